fn main() {
    // Other libraries' constructors start threads (OpenBLAS does), and both patching the C
    // library and taking a process over need to be alone.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst");
    // libfabric unloads its providers at exit, and ours may have a thread.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
