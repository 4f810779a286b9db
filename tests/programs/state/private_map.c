// A private file mapping: a changed page, a zeroed one, a clean one, and one past the end.
#include "state.h"

int main(void) {
    static char text[3 * PAGE + 1];
    start();
    int file = create_file("mapped", memset(text, 'f', 3 * PAGE));
    char *pages = map(4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file);
    close(file);
    pages[0] = 'm';
    memset(pages + PAGE, 0, PAGE);
    be_restored();
    CHECK(pages[0] == 'm' && pages[1] == 'f' && pages[PAGE] == 0 && pages[2 * PAGE] == 'f');
    char first;
    CHECK(read(open(own("mapped"), O_RDONLY), &first, 1) == 1 && first == 'f');
    return finish();
}
