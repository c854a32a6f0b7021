//! The signal handlers of templates and workers.
//!
//! A handler may interrupt anything, so these touch only atomics and make only raw system calls.
//! Whatever a dataset forks inherits them, so each first checks that it is in the process that
//! installed it.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io::{self, Write},
    mem,
    os::{fd::IntoRawFd, unix::net::UnixStream},
    process, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::Relaxed},
    },
};

use libc::{SIG_DFL, SIGBUS, SIGCHLD, SIGINT, SIGSEGV, SIGTERM, c_int, siginfo_t};
use shardfeed_sys::{
    mapped, seccomp,
    slot::{Slot, Termination, stack_signal},
};

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

static INSTALLER: AtomicU32 = AtomicU32::new(0);
/// The pids of the owner, the keeper and, for a worker, the template.
static SUPERVISORS: [AtomicU32; 3] = [const { AtomicU32::new(0) }; 3];
/// Null in a template, also in one that was forked from another pool's worker.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());
/// What handled SIGSEGV and SIGBUS before us: Python's faulthandler, if there is one.
static FAULT_ACTIONS: OnceLock<[libc::sigaction; 2]> = OnceLock::new();
static CHILD_ALARM: AtomicI32 = AtomicI32::new(-1);

/// Ends the process now. Exit handlers belong to the process that we were forked from.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: always allowed.
    unsafe { libc::_exit(code) }
}

/// Returns the action that was there.
fn install(signal: c_int, handler: Option<Handler>) -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and every handler here is async-signal-safe.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = handler.map_or(SIG_DFL, |handler| handler as usize);
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, &mut previous);
        previous
    }
}

/// Has `signal` do what it does by default, once the running handler returns.
fn die_by(signal: c_int) {
    install(signal, None);
    // SAFETY: always allowed.
    unsafe { libc::raise(signal) };
}

fn slot() -> Option<&'static Slot> {
    // SAFETY: a slot that was stored is never freed.
    unsafe { SLOT.load(Relaxed).as_ref() }
}

/// Takes away the handlers of the process that we were forked from, which are not meant for us.
/// Those for faults stay, since faulthandler would not install them a second time.
pub(crate) fn drop_inherited_handlers() {
    let faults = [SIGSEGV, SIGBUS, libc::SIGFPE, libc::SIGABRT, libc::SIGILL];
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)) {
        let previous = install(signal, None);
        if previous.sa_sigaction == libc::SIG_IGN && signal != SIGCHLD {
            // SAFETY: the action is one that the kernel gave us.
            unsafe { libc::sigaction(signal, &previous, ptr::null_mut()) };
        }
    }
}

fn in_installer() -> bool {
    process::id() == INSTALLER.load(Relaxed)
}

/// A template exits on SIGTERM from a supervisor, and disregards it from anyone else: a job
/// scheduler sends it to every process, and the trainer may still need batches to save its state.
pub(crate) fn become_template(owner: u32, keeper: u32) {
    SLOT.store(ptr::null_mut(), Relaxed);
    SUPERVISORS[0].store(owner, Relaxed);
    SUPERVISORS[1].store(keeper, Relaxed);
    // Before the handler that writes the stack, which then calls this one.
    install(stack_signal(), Some(on_stack_written));
    install(libc::SIGSYS, Some(on_blocked_call));
    take_over();
}

/// Installs the handlers again, over any that the dataset's code has installed.
pub(crate) fn take_over() {
    INSTALLER.store(process::id(), Relaxed);
    install(SIGTERM, Some(on_terminate));
    // Python's handler would make it look as if a sample had raised KeyboardInterrupt.
    install(SIGINT, None);
}

/// A socket that turns readable when a child ends. A signalfd would miss the signals that go to
/// threads which the dataset's libraries have started.
pub(crate) fn child_alarm() -> io::Result<UnixStream> {
    let (listening, ringing) = UnixStream::pair()?;
    listening.set_nonblocking(true)?;
    ringing.set_nonblocking(true)?;
    CHILD_ALARM.store(ringing.into_raw_fd(), Relaxed);
    install(SIGCHLD, Some(on_child));
    Ok(listening)
}

pub(crate) fn become_worker(template: u32, slot: Slot) -> &'static Slot {
    install(SIGCHLD, None);
    // SAFETY: with the handler gone, nothing else knows this descriptor.
    unsafe { libc::close(CHILD_ALARM.swap(-1, Relaxed)) };
    SUPERVISORS[2].store(template, Relaxed);
    let slot = Box::leak(Box::new(slot));
    SLOT.store(slot, Relaxed);
    take_over();
    slot
}

/// Goes in front of the handlers that write the stack, since they raise the signal anew and so
/// lose its address.
pub(crate) fn explain_faults() {
    FAULT_ACTIONS.get_or_init(|| [SIGSEGV, SIGBUS].map(|signal| install(signal, Some(on_fault))));
}

extern "C" fn on_terminate(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    if !in_installer() {
        return die_by(signal);
    }
    // SAFETY: the kernel passes a valid `info`, and for SIGTERM it holds the sender.
    let sender = unsafe { (*info).si_pid() } as u32;
    let dismissed = sender != 0 && SUPERVISORS.iter().any(|pid| pid.load(Relaxed) == sender);
    match (slot(), dismissed) {
        (None, false) => {}
        (None, true) => exit(0),
        (Some(slot), true) => {
            slot.set_termination(Termination::Dismissed);
            exit(0);
        }
        (Some(slot), false) => {
            slot.set_termination(Termination::SentBy(sender));
            die_by(signal);
        }
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and reading either member of its union is harmless.
    let (code, address, sender) = unsafe { ((*info).si_code, (*info).si_addr(), (*info).si_pid()) };
    if signal == SIGBUS && code > 0 && mapped::absorb(address) {
        return;
    }
    let name = if signal == SIGSEGV { "SIGSEGV" } else { "SIGBUS" };
    let mut line = io::Cursor::new([0; 96]);
    let _ = match (code > 0, signal) {
        (true, SIGSEGV) => writeln!(line, "{name}: invalid memory access at {address:p}"),
        (true, _) => writeln!(line, "{name}: no memory behind the mapped address {address:p}"),
        (false, _) => writeln!(line, "{name}: sent by pid {sender}"),
    };
    // SAFETY: the pointer and length are those of the text just written.
    unsafe { libc::write(2, line.get_ref().as_ptr().cast(), line.position() as usize) };

    // Rust's own handler would swallow a signal that did not come from a fault, so only a handler
    // without SA_SIGINFO, which faulthandler is, gets its turn.
    let previous = FAULT_ACTIONS.get().map(|actions| &actions[usize::from(signal == SIGBUS)]);
    match previous.filter(|action| action.sa_flags & libc::SA_SIGINFO == 0) {
        // SAFETY: the action is one that the kernel gave us.
        Some(action) => unsafe {
            libc::sigaction(signal, action, ptr::null_mut());
            libc::raise(signal);
        },
        None => die_by(signal),
    }
}

/// Runs for a seccomp profile that traps. One that kills runs no handler.
extern "C" fn on_blocked_call(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    const SYS_SECCOMP: c_int = 1;
    /// The start of a `siginfo_t` for SIGSYS.
    #[repr(C)]
    struct Trap {
        head: [c_int; 3],
        address: *const c_void,
        call: c_int,
    }
    // SAFETY: the kernel passes a valid `info`, and reading any member of its union is harmless.
    let (code, call) = unsafe { ((*info).si_code, (*info.cast::<Trap>()).call) };
    if code == SYS_SECCOMP {
        let mut line = io::Cursor::new([0; 96]);
        let _ = match seccomp::name(call.into()) {
            Some(name) => writeln!(line, "{}{name}", seccomp::BLOCKED),
            None => writeln!(line, "{}{call}", seccomp::BLOCKED),
        };
        // SAFETY: the pointer and length are those of the text just written.
        unsafe { libc::write(2, line.get_ref().as_ptr().cast(), line.position() as usize) };
    }
    if in_installer() {
        // SAFETY: always allowed.
        unsafe { libc::raise(stack_signal()) };
    }
    die_by(signal);
}

extern "C" fn on_stack_written(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    if in_installer() && slot().is_some_and(Slot::finish_stack) {
        // SAFETY: always allowed.
        unsafe { libc::raise(libc::SIGSTOP) };
    }
}

extern "C" fn on_child(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    let errno = nix::errno::Errno::last_raw();
    // SAFETY: one byte is read from the pointer. A full socket has rung already.
    unsafe { libc::write(CHILD_ALARM.load(Relaxed), b"!".as_ptr().cast(), 1) };
    nix::errno::Errno::set_raw(errno);
}
