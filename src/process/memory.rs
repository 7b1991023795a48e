//! How much memory this process may use, and giving pages back to the system.
#![allow(unsafe_code)]

use std::path::Path;

use crate::collections::CollectSmall;

/// The host's physical memory in bytes, or the lowest limit of the process's cgroups if that is less.
pub fn memory_limit() -> Option<u64> {
    physical_memory().into_iter().chain(cgroup_limit(Path::new("/"))).min()
}

#[cfg(unix)]
fn physical_memory() -> Option<u64> {
    system_value(libc::_SC_PHYS_PAGES)?.checked_mul(system_value(libc::_SC_PAGESIZE)?)
}

#[cfg(unix)]
fn system_value(name: libc::c_int) -> Option<u64> {
    // SAFETY: `sysconf` only reads a setting, and gives -1 for one that it does not know.
    u64::try_from(unsafe { libc::sysconf(name) }).ok().filter(|&value| value > 0)
}

#[cfg(windows)]
fn physical_memory() -> Option<u64> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GlobalMemoryStatusEx(status: *mut [u64; 8]) -> i32;
    }
    // A MEMORYSTATUSEX starts with its own size, and has the physical memory in its second word.
    let mut status = [64, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: `status` has the size and alignment of a MEMORYSTATUSEX.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status[1])
}

/// The lowest memory limit of the process's cgroups and their ancestors, in the file system under `root`.
fn cgroup_limit(root: &Path) -> Option<u64> {
    let cgroups = read(&root.join("proc/self/cgroup"));
    let mounts = read(&root.join("proc/self/mountinfo"));
    mounts.lines().filter_map(|mount| mounted_limit(root, mount, &cgroups)).min()
}

/// The lowest limit under one line of `mountinfo`, if it is the mount of a hierarchy that limits memory.
fn mounted_limit(root: &Path, mount: &str, cgroups: &str) -> Option<u64> {
    let (place, file_system) = mount.split_once(" - ")?;
    let controller = match file_system.split(' ').collect_small::<Vec<_>>()[..] {
        ["cgroup2", ..] => "",
        ["cgroup", _, options] if options.split(',').any(|option| option == "memory") => "memory",
        _ => return None,
    };
    let own = cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    })?;
    let mut paths = place.split(' ').skip(3).map(unescape);
    let mounted_cgroup = paths.next()?;
    let mount_point = root.join(paths.next()?.trim_start_matches('/'));
    // A container may have only its own part of the hierarchy mounted.
    let below = Path::new(own).strip_prefix(mounted_cgroup).ok()?;
    below.ancestors().filter_map(|cgroup| folder_limit(&mount_point.join(cgroup))).min()
}

fn folder_limit(folder: &Path) -> Option<u64> {
    // Version 2 writes "max" for no limit, and throttles a process that is over `memory.high`.
    let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
    let limits = files.into_iter().filter_map(|file| read(&folder.join(file)).trim().parse().ok());
    // Version 1 also reports the limits of ancestors that are not mounted.
    let statistics = read(&folder.join("memory.stat"));
    let inherited = statistics.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit ")?.parse().ok());
    limits.chain(inherited).min()
}

/// A file's text, or nothing if it cannot be read.
fn read(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Undoes the octal escapes of a path in `mountinfo`.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

/// Frees `values`, and takes their pages out of resident memory even if the allocator keeps the addresses.
pub fn discard<T: Copy>(mut values: Vec<T>) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if let Some(page) = system_value(libc::_SC_PAGESIZE).map(|page| page as usize) {
        let start = values.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(page);
        let len = size_of_val(&values[..]).saturating_sub(skipped) / page * page;
        if len > 0 {
            // SAFETY: these whole pages lie inside the vector. Its elements have no destructor and are not read again.
            unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_DONTNEED) };
        }
    }
    values.clear();
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "36 32 0:33 / /cg/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n";
    const V2: &str = "42 32 0:39 / /cg rw,relatime - cgroup2 cgroup2 rw,nsdelegate\n";

    fn limit(mounts: &str, cgroups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/self/mountinfo", mounts), ("proc/self/cgroup", cgroups)].iter().chain(files) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        cgroup_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_holds() {
        let files = [("cg/a/b/memory.max", "max\n"), ("cg/a/memory.max", "700\n"), ("cg/other/memory.max", "5\n")];
        assert_eq!(limit(V2, "0::/a/b\n", &files), Some(700));
        assert_eq!(limit(V2, "0::/\n", &files), None);
        assert_eq!(limit(V2, "0::/\n", &[("cg/memory.max", "900\n"), ("cg/memory.high", "800\n")]), Some(800));

        let unlimited = ("cg/memory/a/b/memory.limit_in_bytes", "9223372036854771712\n");
        let files = [unlimited, ("cg/memory/a/memory.limit_in_bytes", "600\n")];
        assert_eq!(limit(&[V2, V1].concat(), "5:cpu,cpuacct:/x\n4:memory:/a/b\n0::/\n", &files), Some(600));
    }

    #[test]
    fn a_container_finds_its_limit_where_only_its_own_cgroup_is_mounted() {
        let mount = "36 32 0:33 /pods/my\\040pod /cg/memory ro - cgroup cgroup rw,memory\n";
        let cgroups = "4:memory:/pods/my pod\n";
        let own = ("cg/memory/memory.limit_in_bytes", "500\n");
        assert_eq!(limit(mount, cgroups, &[own]), Some(500));
        let inherited = ("cg/memory/memory.stat", "cache 0\nhierarchical_memory_limit 400\n");
        assert_eq!(limit(mount, cgroups, &[own, inherited]), Some(400));
    }

    #[test]
    fn a_host_without_cgroups_has_its_physical_memory() {
        assert_eq!(limit("", "", &[]), None);
        assert!(physical_memory().unwrap() >= memory_limit().unwrap());
    }
}
