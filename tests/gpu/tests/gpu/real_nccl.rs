//! Against the header and the library in NVIDIA's wheel, whose `nvidia/nccl` folder `NCCL_WHEEL` names.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use dist_nccl::Library;
use dist_nccl::sys::{self, ncclConfig_t};

fn wheel() -> PathBuf {
    env::var_os("NCCL_WHEEL").expect("run `cargo xtask integration --nccl`").into()
}

fn header_version() -> i32 {
    let header = fs::read_to_string(wheel().join("include/nccl.h")).unwrap();
    header.lines().find_map(|line| line.strip_prefix("#define NCCL_VERSION_CODE ")?.parse().ok()).unwrap()
}

/// A type as `sys` writes it, in C.
fn in_c(rust: &str) -> String {
    match (rust.strip_prefix("*const "), rust.strip_prefix("*mut ")) {
        (Some(target), _) => format!("const {}*", in_c(target)),
        (_, Some(target)) => format!("{}*", in_c(target)),
        _ => rust.strip_prefix("c_").unwrap_or(rust).replace("usize", "size_t"),
    }
}

/// C expressions that hold if our declarations are the header's.
fn claims() -> Vec<String> {
    let has_float8 = header_version() >= sys::FLOAT8_VERSION;
    let constants = sys::CONSTANTS.iter().filter(|(name, _)| has_float8 || !name.starts_with("ncclFloat8"));
    let mut claims: Vec<_> = constants.map(|(name, value)| format!("{name} == {value}LL")).collect();
    // So a header from before the 8-bit floats really lacks them, and one from after has no type that we lack.
    claims.push(format!("ncclNumTypes == {}", if has_float8 { 12 } else { 10 }));
    for (name, arguments, result) in sys::FUNCTIONS {
        let arguments: Vec<_> = arguments.iter().map(|argument| in_c(argument)).collect();
        claims.push(format!("std::is_same<decltype({name}), {}({})>::value", in_c(result), arguments.join(", ")));
    }
    macro_rules! layouts {
        ($($name:ident),*) => {$(
            let (name, size, align) = (stringify!($name), size_of::<sys::$name>(), align_of::<sys::$name>());
            claims.push(format!("sizeof({name}) == {size} && alignof({name}) == {align}"));
        )*};
    }
    layouts!(ncclResult_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t, ncclUniqueId);

    let config = ncclConfig_t::new(false);
    macro_rules! fields {
        ($($name:ident),*) => {$(
            let (name, at, size) = (stringify!($name), offset_of!(ncclConfig_t, $name), size_of_val(&config.$name));
            claims.push(format!("offsetof(ncclConfig_t, {name}) == {at} && sizeof(initial.{name}) == {size}"));
        )*};
    }
    fields!(size, magic, version, blocking, cgaClusterSize, minCTAs, maxCTAs, netName);
    claims.push(format!("initial.magic == {} && NCCL_VERSION(2, 17, 0) == {}", config.magic, config.version));
    claims.push(format!("initial.minCTAs == {}LL && initial.netName == nullptr", config.minCTAs));
    // Ours ends where the header's does, or where its next field begins.
    claims.push(format!("SIZE_OF_2_17 == {}", config.size));
    claims
}

/// What the compiler says, if a claim is false.
fn compile(name: &str, claims: &[String]) -> Result<(), String> {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder).unwrap();
    // All that nccl.h takes from the toolkit.
    let handles = "typedef struct CUstream_st* cudaStream_t; typedef struct CUevent_st* cudaEvent_t;";
    fs::write(folder.join("cuda_runtime.h"), handles).unwrap();
    fs::write(folder.join("cuda_fp16.h"), "#define __CUDA_BF16_TYPES_EXIST__").unwrap();
    let mut source = "#include <cstddef>\n#include <cstdint>\n#include <type_traits>\n#include <nccl.h>\n\
        #if NCCL_VERSION_CODE < 21800\n#define SIZE_OF_2_17 sizeof(ncclConfig_t)\n\
        #else\n#define SIZE_OF_2_17 offsetof(ncclConfig_t, splitShare)\n#endif\n\
        constexpr ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;\n"
        .to_owned();
    claims.iter().for_each(|claim| writeln!(source, "static_assert({claim}, {claim:?});").unwrap());
    fs::write(folder.join("claims.cpp"), source).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-fsyntax-only", "claims.cpp", "-I.", "-I"]).arg(wheel().join("include")).current_dir(folder);
    let output = compiler.output().expect("cannot run c++");
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn declarations_are_those_of_the_header() {
    compile("ours", &claims()).unwrap_or_else(|errors| panic!("{errors}"));
    let swapped = claims().into_iter().map(|claim| claim.replace("ncclRedOp_t, int", "int, ncclRedOp_t"));
    assert!(compile("swapped", &swapped.collect::<Vec<_>>()).unwrap_err().contains("decltype(ncclReduce)"));
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn the_library_has_every_function_and_the_version_of_its_header() {
    let library = Library::load(Some(&wheel().join("lib"))).unwrap();
    assert_eq!(library.version, header_version());
    assert!(library.explain(sys::ncclRemoteError).starts_with("remote process exited"));
}
