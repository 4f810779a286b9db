//! The operators and data types of fi_atomic(3).

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use belay_protocol::Region;

use super::INLINE_BYTES;
use crate::sys::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    Fetch,
    Compare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub form: Form,
    pub datatype: fi_datatype,
    pub operator: fi_op,
}

/// Evaluates `$body` with `$T` as the Rust type of a data type. `long double` has none.
macro_rules! with_type {
    ($datatype:expr, $T:ident => $body:expr) => {
        with_type!($datatype, $T => $body; FI_INT8 i8, FI_UINT8 u8, FI_INT16 i16, FI_UINT16 u16,
            FI_INT32 i32, FI_UINT32 u32, FI_INT64 i64, FI_UINT64 u64, FI_INT128 i128,
            FI_UINT128 u128, FI_FLOAT f32, FI_DOUBLE f64, FI_FLOAT_COMPLEX Complex<f32>,
            FI_DOUBLE_COMPLEX Complex<f64>)
    };
    ($datatype:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $datatype {
            $($name => {
                type $T = $type;
                Some($body)
            })*
            _ => None,
        }
    };
}

impl Atomic {
    /// The size of an element and the most that one call takes, if the operation exists.
    pub fn limits(self) -> Result<fi_atomic_attr> {
        let Self { form, datatype, operator } = self;
        let suits_form = match form {
            Form::Plain => operator <= FI_ATOMIC_WRITE && operator != FI_ATOMIC_READ,
            Form::Fetch => operator <= FI_ATOMIC_WRITE,
            Form::Compare => (FI_CSWAP..=FI_MSWAP).contains(&operator),
        };
        let size = with_type!(datatype, T => {
            T::default().combine(operator, T::default(), T::default()).map(|_| size_of::<T>())
        });
        let size = size.flatten().filter(|_| suits_form).ok_or(Error::NO_SUCH_OPERATION)?;
        let arrays = if form == Form::Compare { 2 } else { 1 };
        Ok(fi_atomic_attr { count: INLINE_BYTES / arrays / size, size })
    }

    /// Changes `window`, and appends what was there to `old` unless the form is plain. `body` holds
    /// the operands and then the values to compare with, where there are any.
    ///
    /// # Safety
    /// The window may be read, and written unless the operator only reads.
    pub unsafe fn apply(self, window: Region, body: &[u8], old: &mut Vec<u8>) {
        let (operands, comparands) = body.split_at(window.length.min(body.len()));
        let old = (self.form != Form::Plain).then_some(old);
        with_type!(self.datatype, T => {
            // SAFETY: the caller's promise.
            unsafe { apply::<T>(self.operator, window, operands, comparands, old) }
        });
    }
}

/// # Safety
/// As for [`Atomic::apply`].
unsafe fn apply<T: Element>(
    operator: fi_op,
    window: Region,
    operands: &[u8],
    comparands: &[u8],
    old: Option<&mut Vec<u8>>,
) {
    let element = |bytes: &[u8], index: usize| {
        let bytes = bytes.get(index * size_of::<T>()..(index + 1) * size_of::<T>());
        // SAFETY: there are enough bytes, and any are a valid element.
        bytes.map_or_else(T::default, |it| unsafe { it.as_ptr().cast::<T>().read_unaligned() })
    };
    let next = |operator, value: T, index| {
        let next = value.combine(operator, element(operands, index), element(comparands, index));
        next.expect("the origin has checked the operator")
    };
    let start = window.address as *mut T;

    // A lock or a flag may be watched and reset by another thread, and must be stored just once.
    macro_rules! update_lone_word {
        ($($atomic:ident $word:ident),*) => {$(
            if (window.length, size_of::<T>()) == (size_of::<$word>(), size_of::<$word>())
                && start.cast::<$word>().is_aligned()
            {
                let change = |word: $word| {
                    let value = next(operator, element(&word.to_ne_bytes(), 0), 0);
                    // SAFETY: they have the same size, and an element has no padding.
                    let changed: $word = unsafe { std::mem::transmute_copy(&value) };
                    (changed != word).then_some(changed)
                };
                // SAFETY: the caller's promise, and it is aligned.
                let word = unsafe { $atomic::from_ptr(start.cast()) };
                let (Ok(before) | Err(before)) = word.fetch_update(SeqCst, SeqCst, change);
                return old.into_iter().for_each(|old| old.extend(before.to_ne_bytes()));
            }
        )*};
    }
    update_lone_word!(AtomicU8 u8, AtomicU16 u16, AtomicU32 u32, AtomicU64 u64);

    if let Some(old) = old.filter(|_| window.length > 0) {
        // SAFETY: the caller's promise.
        old.extend_from_slice(unsafe { std::slice::from_raw_parts(start.cast(), window.length) });
    }
    let update_all = |operator| {
        for index in 0..window.length / size_of::<T>() {
            // SAFETY: the caller's promise.
            unsafe {
                let place = start.add(index);
                place.write_unaligned(next(operator, place.read_unaligned(), index));
            }
        }
    };
    match operator {
        FI_ATOMIC_READ => {}
        // The usual operator gets a loop of its own.
        FI_SUM => update_all(FI_SUM),
        _ => update_all(operator),
    }
}

/// A number without padding, for which any bytes are valid.
trait Element: Copy + Default + PartialEq {
    const ONE: Self;

    /// The new value of a target, or `None` if the type lacks the operator.
    #[inline(always)]
    fn combine(self, operator: fi_op, operand: Self, comparand: Self) -> Option<Self> {
        let zero = Self::default();
        let truth = |holds| Some(if holds { Self::ONE } else { zero });
        match operator {
            FI_LOR => truth(self != zero || operand != zero),
            FI_LAND => truth(self != zero && operand != zero),
            FI_LXOR => truth((self != zero) != (operand != zero)),
            FI_ATOMIC_READ => Some(self),
            FI_ATOMIC_WRITE => Some(operand),
            FI_CSWAP => Some(if comparand == self { operand } else { self }),
            FI_CSWAP_NE => Some(if comparand != self { operand } else { self }),
            _ => self.calculate(operator, operand, comparand),
        }
    }

    /// The operators that not all types have, or have alike.
    fn calculate(self, operator: fi_op, operand: Self, comparand: Self) -> Option<Self>;
}

#[inline(always)]
fn order<T: PartialOrd>(target: T, operator: fi_op, operand: T, comparand: T) -> Option<T> {
    let swaps = match operator {
        FI_MIN => operand < target,
        FI_MAX => operand > target,
        FI_CSWAP_LE => comparand <= target,
        FI_CSWAP_LT => comparand < target,
        FI_CSWAP_GE => comparand >= target,
        FI_CSWAP_GT => comparand > target,
        _ => return None,
    };
    Some(if swaps { operand } else { target })
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {
            const ONE: Self = 1;

            #[inline(always)]
            fn calculate(self, operator: fi_op, operand: Self, comparand: Self) -> Option<Self> {
                match operator {
                    FI_SUM => Some(self.wrapping_add(operand)),
                    FI_PROD => Some(self.wrapping_mul(operand)),
                    FI_BOR => Some(self | operand),
                    FI_BAND => Some(self & operand),
                    FI_BXOR => Some(self ^ operand),
                    FI_MSWAP => Some(operand & comparand | self & !comparand),
                    _ => order(self, operator, operand, comparand),
                }
            }
        }
    )*};
}
integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
struct Complex<T>(T, T);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Element for $type {
            const ONE: Self = 1.0;

            #[inline(always)]
            fn calculate(self, operator: fi_op, operand: Self, comparand: Self) -> Option<Self> {
                match operator {
                    FI_SUM => Some(self + operand),
                    FI_PROD => Some(self * operand),
                    _ => order(self, operator, operand, comparand),
                }
            }
        }

        impl Element for Complex<$type> {
            const ONE: Self = Self(1.0, 0.0);

            #[inline(always)]
            fn calculate(self, operator: fi_op, Self(c, d): Self, _: Self) -> Option<Self> {
                let Self(a, b) = self;
                match operator {
                    FI_SUM => Some(Self(a + c, b + d)),
                    FI_PROD => Some(Self(a * c - b * d, a * d + b * c)),
                    _ => None,
                }
            }
        }
    )*};
}
floats!(f32, f64);
