use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use belay_image::process::Process;
use belay_image::{CHUNK_BYTES, DATA_START, Error, Image, Label, Unpacker, Writer};

const LABEL: Label = Label { job: 7, epoch: 3, rank: 1 };
const DATA_BYTES: usize = 2 * CHUNK_BYTES + 8192;

/// Writes an image whose second megabyte is zeros, and returns its path and its data.
fn sample(directory: &Path) -> (PathBuf, Vec<u8>) {
    let mut memory = vec![0; DATA_BYTES + 4096];
    let start = memory.as_ptr().align_offset(4096);
    let data = &mut memory[start..start + DATA_BYTES];
    data.iter_mut().zip((1..=251).cycle()).for_each(|(byte, value)| *byte = value);
    data[CHUNK_BYTES..2 * CHUNK_BYTES].fill(0);
    let path = directory.join("image");
    let mut writer = Writer::new(path.clone());
    writer.append(&data[..CHUNK_BYTES]).unwrap();
    writer.append(&data[CHUNK_BYTES..]).unwrap();
    let bytes = writer.finish(LABEL, &Process { entry: 42, ..Process::default() }).unwrap();
    assert_eq!(bytes, fs::metadata(&path).unwrap().len() - CHUNK_BYTES as u64);
    (path, data.to_vec())
}

fn check(path: &Path) -> Result<(), Error> {
    Image::open(path, LABEL)?.verify()
}

#[test]
fn an_image_reads_back_without_storing_zeros() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mut data) = sample(directory.path());
    let image = Image::open(&path, LABEL).unwrap();
    image.verify().unwrap();
    assert_eq!(image.contents.process.entry, 42);
    assert_eq!(image.contents.zeros.len(), 1);
    assert_eq!(image.contents.zeros[0], CHUNK_BYTES as u64..2 * CHUNK_BYTES as u64);
    assert!(image.matches(&data));
    let mut memory = vec![1; DATA_BYTES + 4096];
    let start = memory.as_ptr().align_offset(4096);
    image.read_pages(&mut memory[start..start + DATA_BYTES]).unwrap();
    assert!(memory[start..start + DATA_BYTES] == data);
    data[DATA_BYTES - 1] ^= 1;
    assert!(!image.matches(&data));
}

#[test]
fn a_changed_byte_or_a_lost_end_is_noticed_anywhere() {
    let directory = tempfile::tempdir().unwrap();
    let (path, _) = sample(directory.path());
    let whole = fs::read(&path).unwrap();
    let data_start = usize::try_from(DATA_START).unwrap();
    let places = (0..56).step_by(5).chain((data_start..whole.len()).step_by(300_007));
    for place in places.chain([whole.len() - 1]) {
        let mut changed = whole.clone();
        changed[place] ^= 0x10;
        fs::write(&path, &changed).unwrap();
        assert!(matches!(check(&path), Err(Error::Damaged(_))), "byte {place}");
        fs::write(&path, &whole[..place]).unwrap();
        assert!(matches!(check(&path), Err(Error::CutOff { .. })), "cut at {place}");
    }
}

#[test]
fn another_ranks_image_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let (path, _) = sample(directory.path());
    assert!(matches!(Image::open(&path, Label { rank: 0, ..LABEL }), Err(Error::Damaged(_))));
}

#[test]
fn a_shortage_on_this_machine_does_not_condemn_an_image() {
    assert!(!Error::Unreadable(rustix::io::Errno::MFILE.into()).is_damage());
    assert!(check(Path::new("/no/such/image")).unwrap_err().is_damage());
}

fn pack(path: &Path) -> Vec<u8> {
    let mut packed = Vec::new();
    Image::open(path, LABEL).unwrap().pack().unwrap().read_to_end(&mut packed).unwrap();
    packed
}

fn unpack(mut packed: &[u8], path: &Path) -> io::Result<()> {
    let _ = fs::remove_file(path);
    Unpacker::new(&mut packed, LABEL)?.unpack(&mut packed, &mut Writer::new(path.into()))
}

#[test]
fn a_copy_is_the_same_wherever_the_zeros_lie() {
    const BLOCK: usize = 64 << 10;
    let directory = tempfile::tempdir().unwrap();
    let (original, copy) = (directory.path().join("original"), directory.path().join("copy"));
    let patterns: [fn(usize) -> bool; 6] =
        [|_| true, |_| false, |at| at % 3 == 0, |at| at > 70, |at| at < 64, |at| at % 64 == 63];
    for has_data in patterns {
        let bytes = 9 * CHUNK_BYTES + 4096;
        let mut memory = vec![0; bytes + 4096];
        let start = memory.as_ptr().align_offset(4096);
        let data = &mut memory[start..start + bytes];
        for (at, block) in data.chunks_mut(BLOCK).enumerate().filter(|(at, _)| has_data(*at)) {
            block.fill(u8::try_from(at).unwrap() + 1);
        }
        let mut writer = Writer::new(original.clone());
        writer.append(data).unwrap();
        let written = writer.finish(LABEL, &Process::default()).unwrap();
        let packed = pack(&original);
        assert!(packed.len() as u64 <= written);
        unpack(&packed, &copy).unwrap();
        assert!(fs::read(&copy).unwrap() == fs::read(&original).unwrap());
        fs::remove_file(&original).unwrap();
    }
}

#[test]
fn a_copy_that_was_damaged_or_cut_off_on_its_way_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let (packed, copy) = (pack(&sample(directory.path()).0), directory.path().join("copy"));
    for position in [0, 7, 8, 20, packed.len() / 2, packed.len() - 1] {
        let mut damaged = packed.clone();
        damaged[position] ^= 0x40;
        assert!(unpack(&damaged, &copy).is_err(), "byte {position}");
        assert!(unpack(&packed[..position], &copy).is_err(), "{position} bytes");
    }
}
