//! Has the C compiler compare our view of PMIx with the installed header.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use belay_mpi_abi::pmix::{self, Array, Info, Process, Value, key};

#[test]
fn sizes_constants_and_keys_match() {
    let flags = Command::new("pkg-config").args(["--cflags", "pmix"]).output();
    let Some(flags) = flags.ok().filter(|output| output.status.success()) else {
        assert!(std::env::var_os("CI").is_none(), "PMIx's headers are not installed");
        return eprintln!("skipped: PMIx's headers are not installed");
    };
    let sizes = [
        ("sizeof(pmix_proc_t)", size_of::<Process>()),
        ("offsetof(pmix_proc_t, rank)", offset_of!(Process, rank)),
        ("sizeof(pmix_value_t)", size_of::<Value>()),
        ("sizeof(pmix_info_t)", size_of::<Info>()),
        ("offsetof(pmix_info_t, value)", offset_of!(Info, value)),
        ("sizeof(pmix_data_array_t)", size_of::<Array>()),
    ];
    let constants = [
        ("SUCCESS", pmix::SUCCESS),
        ("ERR_NOT_SUPPORTED", pmix::ERR_NOT_SUPPORTED),
        ("OPERATION_SUCCEEDED", pmix::OPERATION_SUCCEEDED),
        ("BOOL", pmix::BOOL.into()),
        ("STRING", pmix::STRING.into()),
        ("UINT16", pmix::UINT16.into()),
        ("UINT32", pmix::UINT32.into()),
        ("INFO", pmix::INFO.into()),
        ("DATA_ARRAY", pmix::DATA_ARRAY.into()),
        ("PROC_RANK", pmix::PROC_RANK.into()),
    ];
    let claims = (sizes.iter().map(|(expression, bytes)| format!("{expression} == {bytes}")))
        .chain(constants.iter().map(|(name, value)| format!("PMIX_{name} == {value}")))
        .chain(
            key::ALL.iter().map(|(name, text)| format!("!__builtin_strcmp(PMIX_{name}, {text:?})")),
        );
    let mut source = "#include <stddef.h>\n#include <pmix_server.h>\n".to_owned();
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"\");").unwrap();
    }
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();

    let flags = String::from_utf8(flags.stdout).unwrap();
    let mut compiler = Command::new("cc");
    compiler.arg("-fsyntax-only").args(flags.split_whitespace()).arg(file.path());
    let output = compiler.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
