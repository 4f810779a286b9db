//! Names for the return addresses of a rank's stack.

use std::fs::File;
use std::path::Path;

use belay_control::layout::RANK_LIBRARY;
use belay_imager::proc::{Proc, Region};
use object::{Object, ObjectSegment, ObjectSymbol, ReadCache};

/// Takes addresses innermost first, from a signal handler; gives names outermost first.
pub fn name_frames(process: Proc, addresses: &[u64]) -> Vec<String> {
    let regions = process.regions().unwrap_or_default();
    let frames = addresses.iter().filter_map(|&address| {
        Some((regions.iter().find(|region| region.addresses.contains(&address))?, address))
    });
    let is_ours = |(region, _): &(&Region, u64)| Path::new(&region.name).ends_with(RANK_LIBRARY);
    // After the handler's frames comes the kernel's way back from it, then the interrupted
    // instruction. The rest are return addresses, which may lie just past their function.
    let interrupted = frames.skip_while(is_ours).skip(1).enumerate();
    let mut names: Vec<_> = interrupted
        .filter(|(_, frame)| !is_ours(frame))
        .map(|(depth, (region, address))| {
            function(region, address - u64::from(depth > 0)).unwrap_or_else(|| {
                format!("[{}]", Path::new(&region.name).file_name().unwrap_or_default().display())
            })
        })
        .collect();
    names.dedup();
    names.reverse();
    names
}

fn function(region: &Region, address: u64) -> Option<String> {
    let cache = ReadCache::new(File::open(&region.name).ok()?);
    let file = object::File::parse(&cache).ok()?;
    let offset = (address + region.offset).checked_sub(region.addresses.start)?;
    let linked = file.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        (start..start + length).contains(&offset).then(|| segment.address() + offset - start)
    })?;
    let mut symbols = file.symbols().chain(file.dynamic_symbols());
    let found =
        symbols.find(|one| (one.address()..one.address() + one.size()).contains(&linked))?;
    Some(found.name().ok()?.to_owned())
}
