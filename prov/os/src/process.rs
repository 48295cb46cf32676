//! Threads, random numbers, the process's memory, and the credentials of other processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::thread::JoinHandle;

use rustix::process::{Resource, getrlimit};

/// The lowest limit of the process's control groups and of those above them, in either version.
fn cgroup_memory_limit() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| std::fs::read_to_string(Path::new(root).join(group).join(file));
        let limits = Path::new(group)
            .ancestors()
            .filter_map(|group| read(group).ok()?.trim().parse::<u64>().ok());
        limits.min()
    };
    groups.lines().filter_map(limit).min()
}

/// How many bytes the process may use.
pub fn memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let limits = limits.into_iter().chain([cgroup_memory_limit()]).flatten();
    limits.fold(
        system.totalram as u64 * u64::from(system.mem_unit),
        u64::min,
    )
}

/// A random number that is not 0.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}

/// Starts a thread that never receives the application's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: both sets are valid for the calls, and the caller's mask is put back before returning.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// Keeps `SIGPIPE` from ending the process, unless the application has its own plan for it. Unlike ignoring the signal,
/// a handler does not pass to the programs that it starts.
pub fn survive_sigpipe() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the action is valid for both calls, and the plugin with its handler is never unloaded.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = do_nothing as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGPIPE, &action, std::ptr::null_mut());
        }
    }
}

/// The process at the other end of a Unix socket, as the kernel knows it.
#[derive(Clone, Copy)]
pub struct Credentials {
    /// It is 0 across PID namespaces, which rustix's type cannot hold.
    pub pid: libc::pid_t,
    pub uid: libc::uid_t,
}

impl Credentials {
    /// If the kernel does not say, the user is one that no process has.
    pub fn of_peer(socket: impl AsFd) -> Credentials {
        let mut peer = libc::ucred {
            pid: 0,
            uid: !0,
            gid: !0,
        };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, out) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the output has the length that is passed.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
        Credentials {
            pid: peer.pid,
            uid: peer.uid,
        }
    }

    pub fn is_own_user(self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }
}

/// The process id at the other end of a Unix socket, if it is our own user's.
pub fn own_users_pid(socket: impl AsFd) -> Option<libc::pid_t> {
    let peer = Credentials::of_peer(socket);
    peer.is_own_user().then_some(peer.pid)
}
