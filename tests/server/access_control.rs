//! The bearer token, cross-site requests, model control, and path traversal or injection through a model's name.

use base64::prelude::{BASE64_STANDARD, Engine};
use tonic::Code;
use vkserve::ErrorKind;
use vkserve::server::{Loading, Server, ServerBuilder};

use crate::grpc::{self, HealthFlag, control, framed, request};
use crate::http::pair;
use crate::rig::{Rig, assert_fails};
use crate::test_server::{TOKEN, TestRepository, row, scaler};

#[test]
fn a_token_guards_everything_but_health() {
    let server = TestRepository::with_double().serve_with(|builder| builder.token(TOKEN));
    let paths = "/ /status /metrics /v2 /v2/models /v2/models/stats /v2/models/double/ready /v2/models/double/config";
    for path in paths.split(' ') {
        server.http.get(path).refuses(401, "Bearer");
        server.http.with("Authorization", format!("bearer  {TOKEN}")).get(path).text();
    }
    server.http.get("/none").refuses(401, "Bearer");
    server.http.control("double", "unload").refuses(401, "Bearer");
    let methods = "ModelInfer ModelStreamInfer ServerMetadata ModelReady ModelMetadata ModelConfig ModelStatistics \
                   RepositoryIndex RepositoryModelLoad RepositoryModelUnload";
    methods.split(' ').for_each(|it| grpc::refuses(server.grpc.raw(it, framed(&[])), Code::Unauthenticated, "Bearer"));
    for wrong in ["Bearer s3cre", "Bearer s3cret2", "Bearer S3CRET", "Bearers3cret", "Basic s3cret", "s3cret"] {
        server.http.with("Authorization", wrong).infer("double", &pair([0.0; 2])).refuses(401, "");
        grpc::refuses(
            server.grpc.with("authorization", wrong).raw("ModelInfer", framed(&[])),
            Code::Unauthenticated,
            "",
        );
    }
    server.grpc.with("authorization", "Bearer s3cret").infer(request("double", &row([0.0; 2]))).unwrap();

    ["live", "ready"].iter().for_each(|it| assert_eq!(server.http.get(&format!("/v2/health/{it}")).json()[it], true));
    assert!(["ServerLive", "ServerReady"].iter().all(|it| server.grpc.call::<HealthFlag>(it, ()).unwrap().value));
    assert!(server.grpc.serves(""));

    // A browser resends a password by itself, so a password opens only the status page.
    let browser = server.http.with("Authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("me:{TOKEN}"))));
    assert!(server.http.get("/").header("WWW-Authenticate").unwrap().starts_with("Basic"));
    assert_eq!(["/", "/status", "/v2"].map(|path| browser.get(path).status), [200, 200, 401]);
    assert_eq!(browser.control("double", "unload").status, 401);

    let engine = Rig::cpu().start();
    ["", "two words"]
        .iter()
        .for_each(|it| assert_fails(Server::builder(&engine).token(*it).start(), ErrorKind::InvalidInput, "token"));
}

#[test]
fn beyond_loopback_model_control_needs_a_token_or_its_switch() {
    type Configure = fn(ServerBuilder) -> ServerBuilder;
    fn open(builder: ServerBuilder) -> ServerBuilder {
        builder.http(([0, 0, 0, 0], 0).into())
    }
    let cases: [(Configure, bool, bool); 5] = [
        (open, false, true),
        (|it| it.grpc(([0, 0, 0, 0], 0).into()), true, false),
        (|it| open(it).token(TOKEN), true, true),
        (|it| open(it).model_control(true), true, true),
        (|it| it.token(TOKEN).model_control(false), false, false),
    ];
    for (configure, over_http, over_grpc) in cases {
        let server = TestRepository::with_double().serve_with(configure);
        let http = server.http.with("Authorization", "Bearer s3cret");
        let grpc = server.grpc.with("authorization", "Bearer s3cret");
        for (verb, method) in [("unload", "RepositoryModelUnload"), ("load", "RepositoryModelLoad")] {
            assert_eq!(http.control("double", verb).status, if over_http { 200 } else { 403 });
            let code = grpc.call::<()>(method, control("double")).err().map(|status| status.code());
            assert_eq!(code, (!over_grpc).then_some(Code::PermissionDenied));
        }
        assert_eq!((http.factor("double"), &*http.index()), (2.0, "double:READY"));
    }
    TestRepository::with_double()
        .serve()
        .http
        .with("Origin", "null")
        .control("double", "unload")
        .refuses(403, "web pages");
}

#[test]
fn loopback_without_a_token_refuses_other_sites() {
    let server = TestRepository::with_double().serve_with(|builder| builder.loading(Loading::OnFirstUse));
    let hosts =
        ["pages.test", "pages.test:80", "localhost.pages.test", "127.0.0.1.pages.test", "192.0.2.1", "notlocalhost"];
    for host in hosts {
        for (header, value) in [("Host", host.to_owned()), ("Origin", format!("http://{host}"))] {
            let http = server.http.with(header, &value);
            let cause = format!("the {header} \"{value}\"");
            ["/", "/status", "/metrics", "/v2/models/double"]
                .iter()
                .for_each(|path| http.get(path).refuses(403, &cause));
            http.infer("double", &pair([0.0; 2])).refuses(403, &cause);
        }
        for grpc in [server.grpc.addressed_to(host), server.grpc.with("origin", &format!("https://{host}"))] {
            grpc::refuses(grpc.infer(request("double", &row([0.0; 2]))), Code::PermissionDenied, host);
        }
    }
    server.http.get("http://pages.test/v2/models/double").refuses(403, "pages.test");
    let image = server.http.with("Sec-Fetch-Site", "cross-site");
    image.get("/v2/models/double/ready").refuses(403, "web pages");
    assert_eq!((image.get("/").status, server.engine.models().len()), (200, 0));

    for host in ["LOCALHOST:8000", "localhost.", "app.localhost", "127.0.0.9:1", "[::1]", "[::1]:8000", "0.0.0.0:8000"]
    {
        let page = server.http.with("Host", host).with("Origin", format!("http://{host}"));
        assert_eq!(page.factor("double"), 2.0);
        page.control("double", "unload").refuses(403, "web pages may not load");
        server.grpc.addressed_to(host).infer(request("double", &row([0.0; 2]))).unwrap();
    }
}

#[test]
fn a_token_or_an_allowed_name_lets_another_host_in() {
    let configurations: [fn(ServerBuilder) -> ServerBuilder; 3] =
        [|it| it.token(TOKEN), |it| it.allow_host("Models.test"), |it| it.allow_host("https://models.test:8443/")];
    for configure in configurations {
        let server = TestRepository::with_double().serve_with(configure);
        let http = server.http.with("Host", "models.test:443").with("Origin", "https://models.test");
        assert_eq!(http.with("Authorization", "Bearer s3cret").factor("double"), 2.0);
        let grpc = server.grpc.addressed_to("models.test").with("authorization", "Bearer s3cret");
        grpc.infer(request("double", &row([0.0; 2]))).unwrap();
        assert_ne!(server.http.with("Host", "other.test").get("/v2").status, 200);
    }
}

#[test]
fn model_control_through_a_proxy_needs_a_token_or_its_switch() {
    type Configure = fn(ServerBuilder) -> ServerBuilder;
    let cases: [(Configure, bool); 3] =
        [(|it| it, false), (|it| it.token(TOKEN), true), (|it| it.model_control(true), true)];
    for (configure, is_allowed) in cases {
        let server = TestRepository::with_double().serve_with(|builder| configure(builder.allow_host("models.test")));
        let headers = ["forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip"];
        let marked = headers.map(|name| (server.http.with(name, "192.0.2.1"), server.grpc.with(name, "192.0.2.1")));
        let renamed = (server.http.with("Host", "models.test"), server.grpc.addressed_to("models.test"));
        for (http, grpc) in marked.into_iter().chain([renamed]) {
            let http = http.with("Authorization", "Bearer s3cret");
            let grpc = grpc.with("authorization", "Bearer s3cret");
            for (verb, method) in [("unload", "RepositoryModelUnload"), ("load", "RepositoryModelLoad")] {
                assert_eq!(http.control("double", verb).status, if is_allowed { 200 } else { 403 });
                let code = grpc.call::<()>(method, control("double")).err().map(|status| status.code());
                assert_eq!(code, (!is_allowed).then_some(Code::PermissionDenied));
            }
            assert_eq!(http.factor("double"), 2.0);
        }
    }
}

#[test]
fn a_name_cannot_reach_outside_the_repository() {
    let outside = TestRepository::with_double().with("secret/1/model.onnx", scaler(2.0));
    let server = TestRepository::new()
        .with("inner/deeper/model.onnx", scaler(2.0))
        .serve_with(|it| it.loading(Loading::OnFirstUse));
    let up = format!("../{}", outside.root().file_name().unwrap().display());
    let whole = outside.path("secret").display().to_string();
    for name in
        [&format!("{up}/double"), &format!("{up}/secret"), &up, &whole, "..", ".", "inner/deeper", "..\\a", "a\0"]
    {
        let encoded: String = name.bytes().map(|byte| format!("%{byte:02x}")).collect();
        server.http.control(&encoded, "load").refuses(404, "no model");
        server.http.infer(&encoded, &pair([0.0; 2])).refuses(404, "no model");
        grpc::refuses(server.grpc.call::<()>("RepositoryModelLoad", control(name)), Code::NotFound, "no model");
    }
    assert!(server.engine.models().is_empty());
}

#[test]
fn any_name_is_served_and_stays_text() {
    let name = "a/<b> \"c\"\\\n%41+é";
    let folder = TestRepository::with_double();
    let path = folder.path("double.onnx");
    let server = folder.serve_with(|builder| builder.model(name, path));
    let encoded: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
    assert_eq!(server.http.infer(&encoded, &pair([0.0; 2])).json()["model_name"], name);
    assert_eq!(server.grpc.infer(request(name, &row([0.0; 2]))).unwrap().model_name, name);
    assert_eq!(server.http.get("/status").json()["models"][0]["name"], name);
    assert_eq!(server.http.metric(r#"vkserve_request_seconds_count{model="a/<b> \"c\"\\\n%41+é"}"#), Some(2.0));
    assert!(!server.http.get("/").text().contains("<b> \"c\""));
}
