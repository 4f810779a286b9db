//! Moves a file to a new inode, so that writes through old descriptors land nowhere.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};

use crate::content;
use crate::journal::Fence;

/// The kernel's limit on an extended attribute, and on the list of their names.
const ATTRIBUTE_BYTES: usize = 64 << 10;

/// `made` sees the copy before it takes the name. A failure leaves the file as it was.
pub fn renew(path: &Path, fence: Fence<'_>, made: impl FnOnce(&Path)) -> io::Result<()> {
    let old = File::open(path)?;
    let status = old.metadata()?;
    let draft = path.with_file_name(format!(".belay-{}", status.ino()));
    fence.announce(&draft);
    let _ = fs::remove_file(&draft);
    let new = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let finish = || {
        fchown(&new, Some(status.uid()), Some(status.gid()))?;
        content::copy(&old, &new)?;
        copy_attributes(&old, &new);
        new.set_permissions(status.permissions())?;
        let times = FileTimes::new().set_accessed(status.accessed()?);
        new.set_times(times.set_modified(status.modified()?))?;
        new.sync_all()?;
        made(&draft);
        fence.wait();
        fs::rename(&draft, path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Access control lists among them. Some belong to the system, which sets them itself.
fn copy_attributes(from: &File, to: &File) {
    let (mut names, mut value) = (vec![0_u8; ATTRIBUTE_BYTES], vec![0_u8; ATTRIBUTE_BYTES]);
    let length = flistxattr(from, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = fgetxattr(from, name, &mut value[..]) {
            let _ = fsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}
