//! Redirects the calls that loaded ELF objects make to a function of the C library, through their global offset tables.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use libc::{Elf64_Rela, Elf64_Sym};

use crate::collections::CollectSmall;

/// `GLOB_DAT` and `JUMP_SLOT`: the relocations that fill a slot of the global offset table.
const SLOT_RELOCATIONS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const DT_RELACOUNT: i64 = 0x6fff_fff9;

/// `Elf64_Dyn`.
#[repr(C)]
#[derive(Clone, Copy)]
struct DynamicEntry {
    tag: i64,
    value: usize,
}

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
    dynamic_section: usize,
}

/// The program or a shared library, as it was mapped when it was listed.
#[derive(PartialEq)]
pub struct LoadedObject {
    name: CString,
    base: usize,
    dynamic_section: usize,
    /// The addresses that the dynamic linker makes read-only after it has relocated them.
    relro: Range<usize>,
}

pub fn loaded_objects() -> Vec<LoadedObject> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the object stays mapped during this call, and `objects` is the list below.
        unsafe { (*objects.cast::<Vec<LoadedObject>>()).extend(LoadedObject::describe(&*info)) };
        0
    }
    let mut objects = Vec::<LoadedObject>::new();
    // SAFETY: `collect` does not unwind, and `objects` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut objects).cast()) };
    objects
}

impl LoadedObject {
    /// # Safety
    /// `info` comes from a call of `dl_iterate_phdr` that has not returned.
    unsafe fn describe(info: &libc::dl_phdr_info) -> Option<Self> {
        // SAFETY: the caller keeps the object mapped.
        let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        // SAFETY: every object has a name. The program's is empty.
        let name = unsafe { CStr::from_ptr(info.dlpi_name) }.to_owned();
        let base = info.dlpi_addr as usize;
        let segment = |kind| {
            let header = headers.iter().find(|header| header.p_type == kind)?;
            let start = base.wrapping_add(header.p_vaddr as usize);
            Some(start..start + header.p_memsz as usize)
        };
        let dynamic_section = segment(libc::PT_DYNAMIC)?.start;
        Some(Self { name, base, dynamic_section, relro: segment(libc::PT_GNU_RELRO).unwrap_or_default() })
    }

    /// Makes this object call `replacement` where it would call `function`. An object that has been unloaded, or whose
    /// table the system will not make writable, is left as it is.
    ///
    /// # Safety
    /// `replacement` has the signature of `function`, and stays mapped. No other thread is in this method.
    pub unsafe fn redirect(&self, function: &CStr, replacement: *const c_void) {
        // SAFETY: with `RTLD_NOLOAD` no constructor runs. `dlopen` waits for a thread that is still relocating the
        // object, and the handle keeps the object mapped. The link map shows that it is the one that was listed.
        unsafe {
            let handle = libc::dlopen(self.name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                // Leave no error behind for the application to find.
                libc::dlerror();
                return;
            }
            let mut map = ptr::null::<LinkMap>();
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            if map.as_ref().is_some_and(|map| map.base == self.base && map.dynamic_section == self.dynamic_section) {
                for slot in self.slots(function).unwrap_or_default() {
                    self.overwrite(slot, replacement as usize);
                }
            }
            libc::dlclose(handle);
        }
    }

    /// The addresses of the slots through which this object imports `function`.
    ///
    /// # Safety
    /// The object is mapped and relocated.
    unsafe fn slots(&self, function: &CStr) -> Option<Vec<usize>> {
        // SAFETY: the section ends with the tag 0, and nothing past that entry is read.
        let entries = (0..).map(|index| unsafe { *(self.dynamic_section as *const DynamicEntry).add(index) });
        let entries: Vec<_> = entries.take_while(|entry| entry.tag != 0).collect_small();
        let value = |tag| entries.iter().find(|entry| entry.tag == tag).map(|entry| entry.value);
        // The dynamic linker turns these offsets into addresses only where the section is writable.
        let address = |tag| value(tag).map(|it| if it < self.base { it.wrapping_add(self.base) } else { it });
        let table = |start_tag, size_tag| {
            let count = value(size_tag).filter(|&size| size > 0)? / size_of::<Elf64_Rela>();
            // SAFETY: the dynamic linker has read the same table.
            Some(unsafe { slice::from_raw_parts(address(start_tag)? as *const Elf64_Rela, count) })
        };
        let symbols = address(DT_SYMTAB)? as *const Elf64_Sym;
        let names = address(DT_STRTAB)? as *const c_char;
        let is_wanted = |relocation: &&Elf64_Rela| {
            // SAFETY: a relocation of these kinds has an entry in the symbol table, and a symbol has a name.
            SLOT_RELOCATIONS.contains(&(relocation.r_info as u32))
                && unsafe {
                    let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
                    // A symbol with a value is this object's own definition or stub, which `replacement` may call.
                    symbol.st_value == 0 && CStr::from_ptr(names.add(symbol.st_name as usize)) == function
                }
        };
        // The relative relocations come first. A large library has megabytes of them, and they name no symbol.
        let data = table(DT_RELA, DT_RELASZ).unwrap_or_default().iter().skip(value(DT_RELACOUNT).unwrap_or(0));
        let relocations = data.chain(table(DT_JMPREL, DT_PLTRELSZ).unwrap_or_default());
        Some(relocations.filter(is_wanted).map(|it| self.base.wrapping_add(it.r_offset as usize)).collect_small())
    }

    /// # Safety
    /// `slot` is in this object's global offset table, and `function` may stand for what the slot holds.
    unsafe fn overwrite(&self, slot: usize, function: usize) {
        // SAFETY: a query with no pointer.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address - address % page_size;
        let page = page_of(slot) as *mut c_void;
        let is_read_only = (page_of(self.relro.start)..page_of(self.relro.end)).contains(&slot);
        // SAFETY: the page holds data, and stays readable. A slot is one aligned word, so a thread that calls through
        // it meanwhile gets either function.
        unsafe {
            if libc::mprotect(page, page_size, libc::PROT_READ | libc::PROT_WRITE) == 0 {
                AtomicUsize::from_ptr(slot as *mut usize).store(function, Ordering::SeqCst);
                if is_read_only {
                    libc::mprotect(page, page_size, libc::PROT_READ);
                }
            }
        }
    }
}
