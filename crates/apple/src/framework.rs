//! Loads AppleNeuralEngine.framework, and verifies every private method before any is called.

use std::ffi::{CStr, CString};
use std::fmt;

use anetrain_ane::driver::Finding;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyClass, AnyObject, Bool, Sel};
use objc2::{Encode, ffi, msg_send};

use crate::Route;
use crate::objc::to_json;

/// A private method. The encoding is arm64's, without frame offsets: result, self, selector, arguments.
struct Method {
    class: &'static CStr,
    /// The selector, after `+` for a class method or `-` for an instance method.
    name: &'static str,
    encoding: &'static str,
}

const fn method(class: &'static CStr, name: &'static str, encoding: &'static str) -> Method {
    Method { class, name, encoding }
}

pub(crate) const CLIENT: &CStr = c"_ANEClient";
pub(crate) const MODEL: &CStr = c"_ANEModel";
pub(crate) const DESCRIPTOR: &CStr = c"_ANEInMemoryModelDescriptor";
pub(crate) const IN_MEMORY_MODEL: &CStr = c"_ANEInMemoryModel";
pub(crate) const SURFACE_OBJECT: &CStr = c"_ANEIOSurfaceObject";
pub(crate) const REQUEST: &CStr = c"_ANERequest";

const OF_BOTH_ROUTES: &[Method] = &[
    method(SURFACE_OBJECT, "+objectWithIOSurface:", "@@:^{__IOSurface=}"),
    method(
        REQUEST,
        "+requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:",
        "@@:@@@@@@@",
    ),
];

const OF_CLIENT: &[Method] = &[
    method(CLIENT, "+sharedConnection", "@@:"),
    method(CLIENT, "-compiledModelExistsFor:", "B@:@"),
    method(CLIENT, "-compileModel:options:qos:error:", "B@:@@I^@"),
    method(CLIENT, "-loadModel:options:qos:error:", "B@:@@I^@"),
    method(CLIENT, "-evaluateWithModel:options:request:qos:error:", "B@:@@@I^@"),
    method(CLIENT, "-unloadModel:options:qos:error:", "B@:@@I^@"),
    method(CLIENT, "-purgeCompiledModel:", "v@:@"),
    method(MODEL, "+modelAtURL:key:", "@@:@@"),
    method(MODEL, "-modelAttributes", "@@:"),
];

const OF_IN_MEMORY: &[Method] = &[
    method(DESCRIPTOR, "+modelWithMILText:weights:optionsPlist:", "@@:@@@"),
    method(IN_MEMORY_MODEL, "+inMemoryModelWithDescriptor:", "@@:@"),
    method(IN_MEMORY_MODEL, "-hexStringIdentifier", "@@:"),
    method(IN_MEMORY_MODEL, "-compiledModelExists", "B@:"),
    method(IN_MEMORY_MODEL, "-compileWithQoS:options:error:", "B@:I@^@"),
    method(IN_MEMORY_MODEL, "-loadWithQoS:options:error:", "B@:I@^@"),
    method(IN_MEMORY_MODEL, "-modelAttributes", "@@:"),
    method(IN_MEMORY_MODEL, "-evaluateWithQoS:options:request:error:", "B@:I@@^@"),
    method(IN_MEMORY_MODEL, "-unloadWithQoS:error:", "B@:I^@"),
    method(IN_MEMORY_MODEL, "-purgeCompiledModel", "v@:"),
];

/// A route works without these two.
const COMPLETION_HANDLER: Method = method(REQUEST, "-setCompletionHandler:", "v@:@?");
const SUBTYPE: Method = method(c"_ANEDeviceInfo", "+aneSubType", "@@:");

impl Method {
    fn examine(&self) -> Finding {
        let expected = self.encoding.replace('B', &Bool::ENCODING.to_string());
        let observed = self.real_encoding().unwrap_or_else(Into::into);
        let ok = observed.replace(|c: char| c.is_ascii_digit(), "") == expected;
        Finding { topic: "selector".into(), name: self.to_string(), expected, observed, ok }
    }

    fn real_encoding(&self) -> Result<String, &'static str> {
        let class = AnyClass::get(self.class).ok_or("no such class")?;
        let owner = if self.name.starts_with('+') { class.metaclass() } else { class };
        let selector = Sel::register(&CString::new(&self.name[1..]).expect("no zero byte in the tables"));
        let method = owner.instance_method(selector).ok_or("no such method")?;
        // SAFETY: a method's encoding is null or a C string that lives as long as its class.
        let encoding =
            unsafe { ffi::method_getTypeEncoding(method).as_ref().map(|text| CStr::from_ptr(text)) };
        Ok(encoding.ok_or("no encoding")?.to_string_lossy().into_owned())
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, selector) = self.name.split_at(1);
        write!(f, "{kind}[{} {selector}]", self.class.to_string_lossy())
    }
}

/// Proof that this process has the methods of a route, with the types that the driver sends.
#[derive(Clone, Copy)]
pub(crate) struct Framework {
    route: Route,
    has_handler: bool,
}

impl Framework {
    /// Loads the framework and verifies the route's methods, telling `report` of each.
    pub fn open(route: Route, report: &dyn Fn(Finding)) -> Result<Self, String> {
        load()?;
        let own = if route == Route::Client { OF_CLIENT } else { OF_IN_MEMORY };
        autoreleasepool(|_| {
            let findings = Vec::from_iter(own.iter().chain(OF_BOTH_ROUTES).map(Method::examine));
            let handler = COMPLETION_HANDLER.examine();
            findings.iter().chain([&handler]).cloned().for_each(report);
            match findings.into_iter().find(|finding| !finding.ok) {
                Some(Finding { name, expected, observed, .. }) => {
                    Err(format!("{name} should be {expected}, but this system has {observed}"))
                }
                None => Ok(Self { route, has_handler: handler.ok }),
            }
        })
    }

    pub fn route(self) -> Route {
        self.route
    }

    /// Whether requests take a completion handler.
    pub fn has_handler(self) -> bool {
        self.has_handler
    }

    /// One of the route's classes.
    pub fn class(self, name: &CStr) -> &'static AnyClass {
        AnyClass::get(name).expect("verified when the framework was opened")
    }

    /// The engine's own name for its generation, such as `h16`.
    pub fn subtype(self) -> Option<String> {
        autoreleasepool(|_| {
            let class = SUBTYPE.examine().ok.then(|| self.class(SUBTYPE.class))?;
            // SAFETY: the method was verified just above.
            let name: Option<Retained<AnyObject>> = unsafe { msg_send![class, aneSubType] };
            Some(to_json(&*name?).as_str()?.to_owned())
        })
    }
}

/// Off a Mac the classes are linked in, by the tests.
fn load() -> Result<(), String> {
    const PATH: &CStr = c"/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine";
    // SAFETY: the path is a C string, and the library is never closed.
    if !cfg!(target_vendor = "apple") || !unsafe { libc::dlopen(PATH.as_ptr(), libc::RTLD_NOW) }.is_null() {
        return Ok(());
    }
    // SAFETY: `dlerror` gives null or a C string that lasts until this thread's next call to the loader.
    let reason = unsafe { libc::dlerror().as_ref().map_or(c"no reason given", |text| CStr::from_ptr(text)) };
    Err(format!("AppleNeuralEngine.framework does not load: {}", reason.to_string_lossy()))
}
