//! The buffers of a call.

use std::ffi::c_void;
use std::ops::Deref;

use belay_protocol::Region;

use super::MOST_PARTS;
use crate::sys::{Error, Result, fi_ioc, iovec};

/// One buffer, in at most `N` parts.
#[derive(Clone, Copy)]
pub struct Parts<const N: usize> {
    regions: [Region; N],
    count: usize,
}

impl<const N: usize> Parts<N> {
    pub const NONE: Self = Self { regions: [Region { address: 0, length: 0 }; N], count: 0 };

    #[inline(always)]
    pub fn one(buffer: *const c_void, length: usize) -> Self {
        let mut parts = Self { count: 1, ..Self::NONE };
        parts.regions[0] = Region { address: buffer.expose_provenance(), length };
        parts
    }

    pub fn length(&self) -> usize {
        self.iter().map(|part| part.length).fold(0, usize::saturating_add)
    }
}

impl Parts<MOST_PARTS> {
    /// # Safety
    /// There are `count` parts.
    #[inline(always)]
    pub unsafe fn many(parts: *const iovec, count: usize) -> Result<Self> {
        let mut regions = Self::NONE.regions;
        let used = regions.get_mut(..count).ok_or(Error::INVALID)?;
        for (index, region) in used.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            let part = unsafe { parts.add(index).read() };
            *region = Region { address: part.iov_base.expose_provenance(), length: part.iov_len };
        }
        Ok(Self { regions, count })
    }

    /// Of parts that are counted in elements of `size` bytes.
    ///
    /// # Safety
    /// There are `count` parts.
    pub unsafe fn arrays(parts: *const fi_ioc, count: usize, size: usize) -> Result<Self> {
        // SAFETY: the caller's promise; both are a pointer and a count.
        let mut parts = unsafe { Self::many(parts.cast(), count) }?;
        parts.regions.iter_mut().for_each(|part| part.length = part.length.saturating_mul(size));
        Ok(parts)
    }
}

impl<const N: usize> Deref for Parts<N> {
    type Target = [Region];

    #[inline(always)]
    fn deref(&self) -> &[Region] {
        &self.regions[..self.count]
    }
}
