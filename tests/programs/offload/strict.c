// A libfabric whose only provider is the real `tcp`, made to behave like FI_STRICT_NAME (verbs, cxi
// or efa) at its most awkward. It checks the rules of their man pages, and writes what it sees to
// FI_STRICT_LOG. With FI_STRICT_FAULTS it also fails some sends, and forges and replays others.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SENDS = 6, RECEIVES = 48, MOST_BYTES = 1 << 20, TAGS = 2, PORTS = 1 << 16, COPIES = 12 };
enum { COPY_BYTES = 512, FAULT_PERIOD = 150, FAULTS = 9 };

#define REAL(name)                                                                                 \
    ((typeof(name) *)dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_DEEPBIND), #name))
#define RULE(condition) ((condition) ? (void)0 : note("broken: " #condition))
// Gives an object its own copy of a table of operations, and keeps the provider's.
#define WRAP(table, real)                                                                          \
    static typeof(*table) copy_of_##real;                                                          \
    real = table, copy_of_##real = *table, table = &copy_of_##real

struct operation {
    void *context;
    const char *bytes;
    size_t length;
    uint64_t digest;
    int is_send, fate;
};
enum fate { CARRIED, FAILED, LOST };

static struct fi_info *tcp;
static struct fi_ops_fabric *fabric_ops;
static struct fi_ops_domain *domain_ops;
static struct fi_ops_mr *mr_ops;
static struct fi_ops_av *av_ops;
static struct fi_ops_cq *cq_ops;
static struct fi_ops_tagged *tagged_ops;
static struct fi_ops *region_ops, *endpoint_ops, *closing_ops;
static struct {
    const char *start, *end;
    int is_open, is_bound, is_enabled;
} region;
static struct operation operations[SENDS + RECEIVES];
static int pending[2], calls, sends, own_port, ports[64];
// For each port and tag, in all processes: the buffers that are posted and not yet spoken for.
static atomic_int (*unclaimed)[TAGS];
// The first letters of an endpoint, for the next one.
static struct copy {
    char bytes[COPY_BYTES];
    size_t length;
} copies[COPIES], replays[COPIES], forgeries[FAULTS];
static int copied, unreplayed, faults;

static void note(const char *what) {
    FILE *log = fopen(getenv("FI_STRICT_LOG"), "ae");
    fprintf(log, "%s\n", what);
    fclose(log);
}

static int is(const char *name) {
    return strncmp(getenv("FI_STRICT_NAME"), name, strlen(name)) == 0;
}

static uint64_t digest(const char *bytes, size_t length) {
    uint64_t sum = 0;
    for (size_t at = 0; at < length; at += at < 64 ? 1 : 509)
        sum = sum * 31 + bytes[at];
    return sum;
}

// The context is the provider's until the operation completes.
static struct operation *begin(const void *bytes, size_t length, void *desc, void *context,
                               int is_send) {
    RULE(desc == &region && region.is_open && region.is_enabled);
    RULE((char *)bytes >= region.start && (char *)bytes + length <= region.end);
    RULE(length <= MOST_BYTES && context != NULL);
    if (++calls % 7 == 0 || pending[is_send] == (is_send ? SENDS : RECEIVES))
        return NULL;
    struct operation *vacant = NULL;
    for (struct operation *it = operations; it < operations + SENDS + RECEIVES; it++)
        if (it->context)
            RULE(it->context != context && it->bytes != bytes);
        else
            vacant = it;
    memset(context, 0x5a, sizeof(struct fi_context2));
    *vacant = (struct operation){context, bytes, length, digest(bytes, length), is_send, CARRIED};
    pending[is_send]++;
    return vacant;
}

static void end(struct operation *operation) {
    for (size_t at = 0; at < sizeof(struct fi_context2); at++)
        RULE(((char *)operation->context)[at] == 0x5a);
    RULE(!operation->is_send || operation->digest == digest(operation->bytes, operation->length));
    pending[operation->is_send]--;
    *operation = (struct operation){0};
}

static struct operation *find(void *context, enum fate fate) {
    for (struct operation *it = operations; it < operations + SENDS + RECEIVES; it++)
        if (it->context && it->fate == (int)fate && (fate != CARRIED || it->context == context))
            return it;
    return NULL;
}

static ssize_t receive(struct fid_ep *ep, void *bytes, size_t length, void *desc, fi_addr_t from,
                       uint64_t tag, uint64_t ignore, void *context) {
    struct operation *operation = begin(bytes, length, desc, context, 0);
    RULE(from == FI_ADDR_UNSPEC && tag < TAGS && ignore == 0);
    if (!operation)
        return -FI_EAGAIN;
    ssize_t code = tagged_ops->recv(ep, bytes, length, NULL, from, tag, ignore, context);
    code ? end(operation) : (void)unclaimed[own_port][tag]++;
    return code;
}

static ssize_t send_copy(struct fid_ep *ep, struct copy *copy, fi_addr_t to) {
    return tagged_ops->send(ep, copy->bytes, copy->length, NULL, to, 0, copy);
}

// Says what becomes of a send, of which only letters are meddled with.
static int meddle(struct fid_ep *ep, const char *bytes, size_t length, fi_addr_t to) {
    for (; unreplayed > 0; unreplayed--) {
        if (send_copy(ep, &replays[unreplayed - 1], to))
            return -FI_EAGAIN;
        note("replayed");
    }
    if (length > COPY_BYTES)
        return CARRIED;
    struct copy copy = {.length = length};
    memcpy(copy.bytes, bytes, length);
    if (copied < COPIES)
        copies[copied++] = copy;
    if (++sends % FAULT_PERIOD != 0 || faults == FAULTS)
        return CARRIED;
    struct copy *forgery = &forgeries[faults++];
    if (faults == FAULTS)
        return note("lost"), LOST;
    if (faults % 3 == 0)
        return note("failed"), FAILED;
    if (faults % 3 == 1)
        return note("refused"), -FI_EIO;
    // One bit of the pass is wrong, and so is all that the ranks would read.
    *forgery = copy;
    forgery->bytes[15] ^= 1;
    memset(forgery->bytes + 64, 0x77, COPY_BYTES - 64);
    if (send_copy(ep, forgery, to) == 0)
        note("forged");
    return CARRIED;
}

static ssize_t send_message(struct fid_ep *ep, const void *bytes, size_t length, void *desc,
                            fi_addr_t to, uint64_t tag, void *context) {
    struct operation *operation = begin(bytes, length, desc, context, 1);
    if (!operation)
        return -FI_EAGAIN;
    int is_faulty = getenv("FI_STRICT_FAULTS") != NULL;
    ssize_t code = is_faulty ? meddle(ep, bytes, length, to) : CARRIED;
    if (code > 0)
        return operation->fate = code, 0;
    code = code ? code : tagged_ops->send(ep, bytes, length, NULL, to, tag, context);
    if (code)
        end(operation);
    else if (!is_faulty)
        RULE(unclaimed[ports[to]][tag]-- > 0);
    return code;
}

// Completions come in reverse order, as nobody has asked for another.
static ssize_t read_queue(struct fid_cq *cq, void *room, size_t count) {
    struct fi_cq_msg_entry found[count], *entries = room;
    struct operation *operation;
    if (find(NULL, FAILED))
        return -FI_EAVAIL;
    if ((operation = find(NULL, LOST))) {
        entries[0] = (struct fi_cq_msg_entry){.op_context = operation->context};
        return end(operation), 1;
    }
    ssize_t total = 0, more = 0, kept = 0;
    while (total < (ssize_t)count && (more = cq_ops->read(cq, found + total, count - total)) > 0)
        total += more;
    while (total-- > 0)
        if ((operation = find(found[total].op_context, CARRIED)))
            end(operation), entries[kept++] = found[total];
    return kept ? kept : more < 0 ? more : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct operation *operation = find(NULL, FAILED);
    if (operation)
        *entry = (struct fi_cq_err_entry){.op_context = operation->context, .err = FI_ECONNRESET};
    else if (cq_ops->readerr(cq, entry, flags) != 1)
        return -FI_EAGAIN;
    if (operation || (operation = find(entry->op_context, CARRIED)))
        end(operation);
    return 1;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
                      void *context) {
    if (attr->wait_obj != FI_WAIT_NONE && !is("verbs"))
        return -FI_ENOSYS;
    RULE(attr->size >= SENDS + RECEIVES && attr->format == FI_CQ_FORMAT_MSG);
    int code = domain_ops->cq_open(domain, attr, cq, context);
    WRAP((*cq)->ops, cq_ops);
    (*cq)->ops->read = read_queue, (*cq)->ops->readerr = read_error;
    return code;
}

static int insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *address,
                  uint64_t flags, void *context) {
    int inserted = av_ops->insert(av, name, count, address, flags, context);
    ports[*address] = ((struct sockaddr_in *)name)->sin_port;
    return inserted;
}

static int open_vector(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av,
                       void *context) {
    int code = domain_ops->av_open(domain, attr, av, context);
    WRAP((*av)->ops, av_ops);
    (*av)->ops->insert = insert;
    return code;
}

static int control_endpoint(struct fid *ep, int command, void *argument) {
    int code = endpoint_ops->control(ep, command, argument);
    struct sockaddr_in name;
    fi_getname(ep, &name, &(size_t){sizeof name});
    own_port = name.sin_port;
    unclaimed[own_port][0] = unclaimed[own_port][1] = 0;
    return code;
}

static int close_endpoint(struct fid *ep) {
    if (region.is_open && region.is_bound)
        return -FI_EBUSY;
    memset(operations, 0, sizeof operations), memset(pending, 0, sizeof pending);
    memcpy(replays, copies, sizeof copies);
    unreplayed = copied, copied = own_port = 0;
    return endpoint_ops->close(ep);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    (void)info;
    int code = domain_ops->endpoint(domain, tcp, ep, context);
    WRAP((*ep)->tagged, tagged_ops);
    WRAP((*ep)->fid.ops, endpoint_ops);
    (*ep)->tagged->send = send_message, (*ep)->tagged->recv = receive;
    (*ep)->fid.ops->control = control_endpoint, (*ep)->fid.ops->close = close_endpoint;
    return code;
}

static int bind_region(struct fid *mr, struct fid *ep, uint64_t flags) {
    RULE(is("cxi") && mr && ep->fclass == FI_CLASS_EP && flags == 0 && own_port != 0);
    return region.is_bound = 1, 0;
}

static int enable_region(struct fid *mr, int command, void *argument) {
    RULE(mr && command == FI_ENABLE && !argument && region.is_bound);
    return region.is_enabled = 1, 0;
}

static int close_region(struct fid *mr) {
    RULE(region.is_bound || pending[0] + pending[1] == 0);
    return region.is_open = 0, region_ops->close(mr);
}

static int register_region(struct fid *domain, const void *start, size_t length, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr,
                           void *context) {
    RULE(!region.is_open && access == (FI_SEND | FI_RECV) && offset == 0);
    // FI_MR_ALLOCATED, and whole pages for the sake of `fork`.
    RULE(msync((void *)start, length, MS_ASYNC) == 0 && length % getpagesize() == 0);
    RULE(getenv("RDMAV_FORK_SAFE") != NULL);
    int code = mr_ops->reg(domain, start, length, access, offset, key, flags, mr, context);
    region = (typeof(region)){start, (char *)start + length, 1, 0, !is("cxi")};
    WRAP((*mr)->fid.ops, region_ops);
    (*mr)->fid.ops->bind = bind_region, (*mr)->fid.ops->control = enable_region;
    (*mr)->fid.ops->close = close_region, (*mr)->mem_desc = &region;
    return code;
}

static int close_domain(struct fid *domain) {
    int code = closing_ops->close(domain);
    RULE(code == 0 && !region.is_open && own_port == 0);
    note("closed");
    return code;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    RULE(info->ep_attr->max_msg_size == MOST_BYTES);
    int code = fabric_ops->domain(fabric, tcp, domain, context);
    WRAP((*domain)->ops, domain_ops);
    WRAP((*domain)->mr, mr_ops);
    WRAP((*domain)->fid.ops, closing_ops);
    (*domain)->ops->cq_open = open_queue, (*domain)->ops->av_open = open_vector;
    (*domain)->ops->endpoint = open_endpoint, (*domain)->mr->reg = register_region;
    (*domain)->fid.ops->close = close_domain;
    return code;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    char path[4096];
    snprintf(path, sizeof path, "%s.buffers", getenv("FI_STRICT_LOG"));
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    RULE(ftruncate(file, PORTS * sizeof *unclaimed) == 0);
    unclaimed = mmap(NULL, PORTS * sizeof *unclaimed, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    note(attr->prov_name);
    int code = REAL(fi_fabric)(tcp->fabric_attr, fabric, context);
    WRAP((*fabric)->ops, fabric_ops);
    (*fabric)->ops->domain = open_domain;
    return code;
}

// The first offer takes only short messages, as that of `efa-direct` does.
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info) {
    (void)node, (void)service, (void)flags;
    int mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    mr_mode |= is("cxi") ? FI_MR_ENDPOINT : FI_MR_VIRT_ADDR;
    if (!is(hints->fabric_attr->prov_name) || (hints->domain_attr->mr_mode & mr_mode) != mr_mode ||
        !(hints->mode & FI_CONTEXT2) || hints->ep_attr->type != FI_EP_RDM)
        return -FI_ENODATA;
    struct fi_info *wishes = fi_dupinfo(hints);
    wishes->fabric_attr->prov_name = strdup("tcp");
    wishes->domain_attr->mr_mode = 0, wishes->mode = 0;
    int code = REAL(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, wishes, &tcp);
    if (code)
        return code;
    struct fi_info *offer = fi_dupinfo(tcp);
    offer->fabric_attr->prov_name = strdup(getenv("FI_STRICT_NAME"));
    offer->mode = FI_CONTEXT2, offer->domain_attr->mr_mode = mr_mode;
    offer->tx_attr->size = SENDS, offer->rx_attr->size = RECEIVES;
    offer->ep_attr->max_msg_size = MOST_BYTES;
    *info = fi_dupinfo(offer);
    (*info)->ep_attr->max_msg_size = 8 << 10, (*info)->next = offer;
    return 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    return REAL(fi_dupinfo)(info);
}

void fi_freeinfo(struct fi_info *info) {
    REAL(fi_freeinfo)(info);
}

const char *fi_strerror(int number) {
    return REAL(fi_strerror)(number);
}
