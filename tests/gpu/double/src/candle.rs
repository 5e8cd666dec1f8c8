//! candle's kernels, found by name.
//!
//! Each kernel takes the arguments that candle-kernels declares for it, and computes in `f64`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use half::{bf16, f16};

use crate::device::{self, Stream};
use crate::driver::exports;
use crate::{broken, require};

exports! {
    fn cuModuleLoadData(module: *mut usize, _: *const c_void) { *module = 1 }
    fn cuModuleUnload(_: usize) {}
    fn cuModuleGetFunction(function: *mut *const String, _: usize, name: *const c_char) {
        *function = Box::leak(Box::new(CStr::from_ptr(name).to_string_lossy().into_owned()))
    }
    fn cuLaunchKernel(
        name: &'static String, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint,
        stream: *const Stream, arguments: *const *const u8, _: *const c_void
    ) {
        let work = kernel(name, Arguments(arguments));
        Stream::of(stream).push(move || {
            device::lag();
            work()
        })
    }
}

/// The linker wants these, and no case calls them.
macro_rules! absent {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            broken(concat!("the doubles have no ", stringify!($name)))
        }
    )*};
}
absent! {
    cuModuleLoad cuMemAlloc_v2 cuMemFree_v2 cuCtxDestroy_v2 cuMemcpyPeerAsync cuStreamIsCapturing
    curandGenerateUniformDouble curandGenerateNormal curandGenerateNormalDouble
}

struct Arguments(*const *const u8);

impl Arguments {
    unsafe fn next<T: Copy>(&mut self) -> T {
        unsafe {
            self.0 = self.0.add(1);
            *(*self.0.sub(1)).cast()
        }
    }

    unsafe fn number(&mut self, of: &str) -> f64 {
        unsafe {
            self.0 = self.0.add(1);
            decode(of, std::slice::from_raw_parts(*self.0.sub(1), encode(of, 0.0).len()))
        }
    }
}

macro_rules! types {
    ($($type:ident: $widen:expr, $narrow:expr;)*) => {
        fn decode(of: &str, bytes: &[u8]) -> f64 {
            match of {
                $(stringify!($type) => $widen(<$type>::from_ne_bytes(*bytes.first_chunk().unwrap())),)*
                _ => broken(&format!("the doubles have no kernels on {of}")),
            }
        }

        fn encode(of: &str, value: f64) -> Vec<u8> {
            match of {
                $(stringify!($type) => <$type>::to_ne_bytes($narrow(value)).to_vec(),)*
                _ => broken(&format!("the doubles have no kernels on {of}")),
            }
        }
    };
}

types! {
    u8: f64::from, |value| value as u8;
    u32: f64::from, |value| value as u32;
    i64: |value| value as f64, |value| value as i64;
    f16: f16::to_f64, f16::from_f64;
    bf16: bf16::to_f64, bf16::from_f64;
    f32: f64::from, |value| value as f32;
    f64: f64::from, f64::from;
}

#[derive(Clone, Copy)]
pub(crate) struct Array {
    pub address: u64,
    pub of: &'static str,
}

impl Array {
    pub(crate) fn get(self, index: usize) -> f64 {
        let size = encode(self.of, 0.0).len();
        decode(self.of, &device::read(self.address + (index * size) as u64, size))
    }

    pub(crate) fn set(self, index: usize, value: f64) {
        let bytes = encode(self.of, value);
        device::write(self.address + (index * bytes.len()) as u64, &bytes);
    }
}

/// In device memory: the dimensions, and then each input's strides. It is null if all inputs are contiguous.
#[derive(Clone, Copy)]
struct Layout {
    dims: usize,
    address: u64,
}

impl Layout {
    fn place(self, input: usize, mut index: usize) -> usize {
        if self.address == 0 {
            return index;
        }
        let word = |at: usize| usize::from_ne_bytes(device::read(self.address + 8 * at as u64, 8).try_into().unwrap());
        let mut place = 0;
        for dim in (0..self.dims).rev() {
            place += index % word(dim) * word((input + 1) * self.dims + dim);
            index /= word(dim);
        }
        place
    }
}

type Work = Box<dyn FnOnce() + Send>;

/// Reads the arguments now, and device memory only once the work runs.
unsafe fn kernel(name: &'static str, mut arguments: Arguments) -> Work {
    let (operation, of) = name.rsplit_once('_').unwrap_or((name, ""));
    let of_ids = if operation.ends_with("i64") { "i64" } else { "u32" };
    unsafe {
        match operation {
            "copy2d" => {
                let [from, to] = [(); 2].map(|()| Array { address: arguments.next(), of });
                let [rows, len, from_stride, to_stride] = [(); 4].map(|()| arguments.next::<u32>() as usize);
                let copy = move |row, at| to.set(row * to_stride + at, from.get(row * from_stride + at));
                Box::new(move || (0..rows * len).for_each(|index| copy(index / len, index % len)))
            }
            "fast_sum_small" | "fast_sum" | "fast_max" => {
                let [count, each] = [(); 2].map(|()| arguments.next::<usize>());
                let results = if operation == "fast_sum_small" { count } else { count / each };
                let layout = Layout { dims: arguments.next(), address: arguments.next() };
                let [from, to] = [(); 2].map(|()| Array { address: arguments.next(), of });
                let fold = if operation == "fast_max" { f64::max } else { |sum, value| sum + value };
                let values =
                    move |index| (index * each..(index + 1) * each).map(move |at| from.get(layout.place(0, at)));
                Box::new(move || (0..results).for_each(|index| to.set(index, values(index).reduce(fold).unwrap())))
            }
            "const_set" => {
                let (count, layout) = (arguments.next(), Layout { dims: arguments.next(), address: arguments.next() });
                let (value, to) = (arguments.number(of), Array { address: arguments.next(), of });
                Box::new(move || (0..count).for_each(|index| to.set(layout.place(0, index), value)))
            }
            "is_u32" | "is_i64" | "gather_u32" | "gather_i64" => {
                let (count, is_select) = (arguments.next::<usize>(), operation.starts_with("is"));
                if is_select {
                    arguments.next::<usize>();
                    arguments.next::<u64>();
                }
                let [ids, from, to] = [of_ids, of, of].map(|of| Array { address: arguments.next(), of });
                let [_, rows, picked, right] = [(); 4].map(|()| arguments.next::<usize>());
                Box::new(move || {
                    for at in 0..count {
                        let row = row_in(ids, if is_select { at / right % picked } else { at }, rows);
                        to.set(
                            at,
                            row.map_or(0.0, |row| from.get((at / (picked * right) * rows + row) * right + at % right)),
                        );
                    }
                })
            }
            "ia_u32" | "ia_i64" | "sa_u32" | "sa_i64" => {
                let (ids, is_by_row) = (Array { address: arguments.next(), of: of_ids }, operation.starts_with("ia"));
                if is_by_row {
                    arguments.next::<usize>();
                }
                let [from, to] = [(); 2].map(|()| Array { address: arguments.next(), of });
                let [left, picked, rows, right] = [(); 4].map(|()| arguments.next::<usize>());
                Box::new(move || {
                    for at in 0..left * picked * right {
                        let Some(row) = row_in(ids, if is_by_row { at / right % picked } else { at }, rows) else {
                            continue;
                        };
                        let place = (at / (picked * right) * rows + row) * right + at % right;
                        to.set(place, to.get(place) + from.get(at));
                    }
                })
            }
            _ => element_wise(operation, of, arguments),
        }
    }
}

/// The largest index of a type stands for no row.
fn row_in(ids: Array, at: usize, rows: usize) -> Option<usize> {
    let row = Some(ids.get(at)).filter(|row| *row != decode(ids.of, &encode(ids.of, f64::MAX)))? as usize;
    require(row < rows, "an index is out of range");
    Some(row)
}

/// The arguments are the count, the layout, the inputs and the output; `affine` has two numbers after those.
unsafe fn element_wise(operation: &'static str, of: &'static str, mut arguments: Arguments) -> Work {
    let (inputs, output, compute): (&[_], _, fn(&[f64]) -> f64) = match operation {
        "affine" => (&[of], of, |x| x[0] * x[1] + x[2]),
        "ucopy" => (&[of], of, |x| x[0]),
        "uneg" => (&[of], of, |x| -x[0]),
        "usqr" => (&[of], of, |x| x[0] * x[0]),
        "usqrt" => (&[of], of, |x| x[0].sqrt()),
        "utanh" => (&[of], of, |x| x[0].tanh()),
        "uexp" => (&[of], of, |x| x[0].exp()),
        "ulog" => (&[of], of, |x| x[0].ln()),
        "urecip" => (&[of], of, |x| x[0].recip()),
        "usilu" => (&[of], of, |x| x[0] / (1.0 + (-x[0]).exp())),
        "badd" => (&[of, of], of, |x| x[0] + x[1]),
        "bsub" => (&[of, of], of, |x| x[0] - x[1]),
        "bmul" => (&[of, of], of, |x| x[0] * x[1]),
        "bdiv" => (&[of, of], of, |x| x[0] / x[1]),
        "bminimum" => (&[of, of], of, |x| x[0].min(x[1])),
        "bmaximum" => (&[of, of], of, |x| x[0].max(x[1])),
        "eq" => (&[of, of], "u8", |x| (x[0] == x[1]).into()),
        "ge" => (&[of, of], "u8", |x| (x[0] >= x[1]).into()),
        "ne" => (&[of, of], "u8", |x| (x[0] != x[1]).into()),
        "where_u8" => (&["u8", of, of], of, |x| if x[0] != 0.0 { x[1] } else { x[2] }),
        _ => match operation.strip_prefix("cast_") {
            Some(from) => (&[from], of, |x| x[0]),
            None => broken(&format!("the doubles have no kernel {operation}_{of}")),
        },
    };
    unsafe {
        let (count, layout) = (arguments.next(), Layout { dims: arguments.next(), address: arguments.next() });
        let inputs: Vec<_> = inputs.iter().map(|of| Array { address: arguments.next(), of }).collect();
        let output = Array { address: arguments.next(), of: output };
        let numbers: Vec<_> = (0..if operation == "affine" { 2 } else { 0 }).map(|_| arguments.number(of)).collect();
        Box::new(move || {
            for index in 0..count {
                let values = inputs.iter().enumerate().map(|(input, array)| array.get(layout.place(input, index)));
                output.set(index, compute(&values.chain(numbers.iter().copied()).collect::<Vec<_>>()));
            }
        })
    }
}
