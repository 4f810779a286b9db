use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAGIC: [u8; 16] = *b"belay x86-64 img";
pub const VERSION: u64 = 1;

/// The first bytes of an image. Magic and version keep their places in every format.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 16],
    pub version: U64,
    pub data_bytes: U64,
    pub contents_bytes: U64,
    pub contents_checksum: U64,
    pub checksum: U64,
}

impl Header {
    pub fn new(data_bytes: u64, contents: &[u8]) -> Self {
        let mut header = Self {
            magic: MAGIC,
            version: VERSION.into(),
            data_bytes: data_bytes.into(),
            contents_bytes: (contents.len() as u64).into(),
            contents_checksum: xxh3_64(contents).into(),
            checksum: 0.into(),
        };
        header.checksum = header.own_checksum().into();
        header
    }

    pub fn own_checksum(&self) -> u64 {
        xxh3_64(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)])
    }
}
