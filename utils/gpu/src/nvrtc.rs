use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;
use sha2::{Digest, Sha256};

use crate::{Error, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;

/// CUDA source and the options to compile it with. It can include no header.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Source {
    /// The CUDA C++ text.
    pub text: String,
    /// NVRTC options, such as `-DWIDTH=4`.
    pub options: Vec<String>,
}

/// NVIDIA's run-time compiler. It needs no GPU or driver.
#[derive(Debug, Clone)]
pub struct Nvrtc {
    library: &'static Library,
    cache: Option<PathBuf>,
}

impl Nvrtc {
    /// Loads NVRTC from a path, or from a name such as `libnvrtc.so.13`. It stays loaded.
    pub fn open(library: &Path) -> Result<Self> {
        let load = |file: &Path| {
            // SAFETY: NVRTC's initialisers have no preconditions.
            let opened = unsafe { Library::new(file.as_os_str()) };
            opened
                .map(|opened| &*Box::leak(Box::new(opened)))
                .map_err(|error| Error::load(file.display(), &error))
        };
        let nvrtc = Nvrtc { library: load(library)?, cache: None };
        // NVRTC opens its built-ins by name, and a wheel's folder is not on the loader's path.
        let (major, minor) = nvrtc.version()?;
        let builtins = library.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        load(&builtins).or_else(|_| load(builtins.file_name().unwrap_or_default().as_ref()))?;
        Ok(nvrtc)
    }

    /// Keeps each CUBIN in `folder`, by source, options, architecture and NVRTC version.
    ///
    /// A damaged entry is compiled again, and a folder that cannot be written costs only time.
    pub fn with_cache(self, folder: impl Into<PathBuf>) -> Self {
        Nvrtc { cache: Some(folder.into()), ..self }
    }

    /// The major and minor version.
    pub fn version(&self) -> Result<(i32, i32)> {
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_uint;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the function's C signature, and both integers outlive the call.
        unsafe { self.function::<Version>("nvrtcVersion")?(&mut major, &mut minor) };
        Ok((major, minor))
    }

    /// The architectures that it can compile for, oldest first.
    pub fn archs(&self) -> Result<Vec<u32>> {
        type Get = unsafe extern "C" fn(*mut u32) -> c_uint;
        let mut count = 0;
        // SAFETY: these are the C signatures, and the second writes as many as the first reported.
        unsafe {
            self.function::<Get>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut archs = vec![0; count as usize];
            self.function::<Get>("nvrtcGetSupportedArchs")?(archs.as_mut_ptr());
            Ok(archs)
        }
    }

    /// Compiles for `arch` (90 is sm_90). A CUBIN, unlike PTX, also loads on an older driver.
    ///
    /// For a GPU that is newer than this NVRTC, it gives the CUBIN of an older one in the same
    /// generation, or else PTX. That GPU runs either.
    pub fn compile(&self, source: &Source, arch: u32) -> Result<Vec<u8>> {
        let Some(folder) = &self.cache else { return self.run(source, arch) };
        let (major, minor) = self.version()?;
        let key =
            format!("{major}.{minor}\0{arch}\0{}\0{}", source.options.join("\0"), source.text);
        let path = folder.join(format!("{}.v1", hex::encode(Sha256::digest(key))));
        if let Some(cubin) = read_entry(&path) {
            return Ok(cubin);
        }
        let cubin = self.run(source, arch)?;
        files::write(&path, [&Sha256::digest(&cubin)[..], &cubin].concat()).ok();
        Ok(cubin)
    }

    fn run(&self, source: &Source, arch: u32) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_uint;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_uint;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_uint;

        let c_string = |text: &str| CString::new(text).map_err(|e| Error::Invalid(e.to_string()));
        let text = c_string(&source.text)?;
        let known = self.archs()?.into_iter().filter(|&known| known <= arch).max().unwrap_or(arch);
        let (kind, [size, get]) = match known / 10 == arch / 10 {
            true => ("sm", ["nvrtcGetCUBINSize", "nvrtcGetCUBIN"]),
            false => ("compute", ["nvrtcGetPTXSize", "nvrtcGetPTX"]),
        };
        // sm_101 is a Jetson's, whose code runs on no other GPU.
        let known = if known == 101 && arch != 101 { 100 } else { known };
        let fixed = [format!("--gpu-architecture={kind}_{known}"), "--std=c++17".to_owned()];
        let options = fixed.iter().chain(&source.options).map(|option| c_string(option));
        let options = options.collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        // SAFETY: the types are the functions' C signatures, every string outlives the calls, and
        // the program is used only between its creation and its destruction.
        unsafe {
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<Destroy>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            match create(&mut program, text.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()) {
                0 => {}
                code => return Err(Error::Compile(format!("error {code} creating the program"))),
            }
            let outcome = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => self.output(program, size, get),
                _ => self.output(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog").and_then(
                    |log| Err(Error::Compile(String::from_utf8_lossy(&log).replace('\0', ""))),
                ),
            };
            destroy(&mut program);
            outcome
        }
    }

    /// # Safety
    /// `program` must be live, and the names must be a size query and its matching getter.
    unsafe fn output(
        &self,
        program: Program,
        size: &'static str,
        get: &'static str,
    ) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_uint;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_uint;
        let mut len = 0;
        // SAFETY: the getter writes as many bytes as the size query reported.
        unsafe {
            self.function::<Size>(size)?(program, &mut len);
            let mut bytes = vec![0; len];
            match self.function::<Get>(get)?(program, bytes.as_mut_ptr()) {
                0 => Ok(bytes),
                code => Err(Error::Compile(format!("{get} returned {code}"))),
            }
        }
    }

    /// # Safety
    /// `F` must be the function's C signature.
    unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<F>(name) }.map(|f| *f).map_err(|_| Error::MissingFunction(name))
    }
}

/// An entry is the CUBIN's SHA-256, then the CUBIN: the driver does not survive a cut one.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = std::fs::read(path).ok()?;
    let (digest, cubin) = entry.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(cubin)[..] == *digest).then(|| cubin.to_vec())
}
