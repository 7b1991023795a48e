//! Chooses the HTTP or SOCKS proxy for a request, from `HTTPS_PROXY`, `NO_PROXY` and the like.
//!
//! ureq's own parsing of these variables skips a malformed one, and then connects directly.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use ureq::http::Uri;

use crate::error::{Result, error};

/// The variables for each scheme, by precedence. Those of the other scheme come last, so that only `NO_PROXY` lets a
/// request bypass a configured proxy.
const FOR_HTTPS: [&str; 6] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "http_proxy", "HTTP_PROXY"];
const FOR_HTTP: [&str; 6] = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "https_proxy", "HTTPS_PROXY"];
const EXEMPTIONS: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// The proxy for `target`, and the variable that names it.
pub fn from_env(target: &Uri) -> Result<Option<(&'static str, Proxy)>> {
    if first_set(&EXEMPTIONS).is_some_and(|(_, list)| is_exempt(&list, target)) {
        return Ok(None);
    }
    let variables = if is_https(target) { &FOR_HTTPS } else { &FOR_HTTP };
    let Some((variable, address)) = first_set(variables) else { return Ok(None) };
    // The message leaves the address out, because it may hold a password.
    let malformed = || {
        error!(
            InvalidInput,
            "{variable} is not a proxy's address; write SCHEME://[USER:PASSWORD@]HOST[:PORT], with http, https, \
             socks4, socks4a, socks5 or socks5h"
        )
    };
    Ok(Some((variable, parse(&address).ok_or_else(malformed)?)))
}

fn is_https(target: &Uri) -> bool {
    target.scheme_str() == Some("https")
}

/// The first of `variables` that is not blank, and its value.
fn first_set(variables: &[&'static str]) -> Option<(&'static str, String)> {
    variables.iter().find_map(|&variable| {
        let value = std::env::var_os(variable)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some((variable, value))
    })
}

/// Parses a proxy's address. Refuses what ureq would misread: a bad port, or a password with a bare `/`, `?` or `#`.
fn parse(address: &str) -> Option<Proxy> {
    let proxy = Proxy::new(address).ok()?;
    let after_scheme = address.split_once("://").map_or(address, |(_, rest)| rest);
    let host_and_port = after_scheme.trim_end_matches('/').rsplit('@').next()?;
    let port = host_and_port.strip_prefix(proxy.host())?;
    let has_valid_port = port.is_empty() || proxy.uri().port_u16().is_some();
    let has_path = after_scheme.trim_end_matches('/').contains(['/', '?', '#']);
    (!proxy.host().is_empty() && has_valid_port && !has_path).then_some(proxy)
}

/// Returns true if `list`, the value of `NO_PROXY`, names `target`.
fn is_exempt(list: &str, target: &Uri) -> bool {
    let host = without_brackets(target.host().unwrap_or_default()).to_ascii_lowercase();
    let port = target.port_u16().unwrap_or(if is_https(target) { 443 } else { 80 });
    let with_port = format!(":{port}");
    list.to_ascii_lowercase().split([',', ' ']).any(|entry| {
        // The end of a bare IPv6 address is no port.
        let is_address = entry.parse::<IpAddr>().is_ok();
        let entry = entry.strip_suffix(&with_port).filter(|_| !is_address).unwrap_or(entry);
        entry == "*" || names_host(without_brackets(entry), &host)
    })
}

/// An entry matches an IP address by equality or as a network, and a domain by equality or as a parent domain.
fn names_host(entry: &str, host: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        return entry.parse() == Ok(address) || entry.parse::<IpNet>().is_ok_and(|network| network.contains(&address));
    }
    let domain = entry.trim_start_matches("*.").trim_start_matches('.');
    !domain.is_empty() && host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn without_brackets(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_it_is_written_or_refused() {
        for (address, host, port) in [
            ("proxy.test", "proxy.test", 80),
            ("proxy.test:3128", "proxy.test", 3128),
            ("HTTP://user:p%2Fw@proxy.test:3128/", "proxy.test", 3128),
            ("socks5h://[::1]", "[::1]", 1080),
        ] {
            let proxy = parse(address).unwrap();
            assert_eq!((proxy.host(), proxy.port()), (host, port));
        }
        for address in [
            "ftp://proxy.test",
            "http://",
            "http://:3128",
            "http://proxy.test:99999",
            "http://proxy.test:port",
            "http://proxy test",
            "http://user:12/34@proxy.test",
            "http://user:12#34@proxy.test",
            "http:/proxy.test",
            "\"http://proxy.test\"",
        ] {
            assert!(parse(address).is_none(), "{address}");
        }
    }

    #[test]
    fn no_proxy_exempts_the_hosts_that_it_names_and_no_others() {
        for (list, target, expected) in [
            ("*", "https://hub.test", true),
            ("other.test, HUB.test", "https://Hub.test", true),
            ("hub.test", "https://store.hub.test", true),
            (".hub.test", "https://hub.test", true),
            ("*.hub.test", "https://store.hub.test", true),
            ("hub.test:443", "https://hub.test", true),
            ("hub.test:8443", "https://hub.test", false),
            ("hub.test", "https://otherhub.test", false),
            ("hub.", "https://hub.test", false),
            (",, ,.", "https://hub.test.", false),
            ("127.0.0.0/8", "http://127.0.0.1:80", true),
            ("0.1", "http://127.0.0.1", false),
            ("::1", "http://[::1]:1", true),
            ("[::1]:81", "http://[::1]:81", true),
            ("::1:80", "http://[::1]", false),
        ] {
            assert_eq!(is_exempt(list, &target.parse().unwrap()), expected, "{list} for {target}");
        }
    }
}
