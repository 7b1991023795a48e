//! The token, model control, and names that try to be more than names.

use base64::prelude::{BASE64_STANDARD, Engine};
use tonic::Code;
use vkserve::ErrorKind;
use vkserve::server::{Loading, Server, ServerBuilder};

use crate::grpc::{self, Flag, control, framed, request};
use crate::http::pair;
use crate::rig::{Rig, assert_fails};
use crate::site::{Folder, TOKEN, row, scaler};

#[test]
fn a_token_guards_everything_but_health() {
    let site = Folder::usual().serve_with(|builder| builder.token(TOKEN));
    let paths = "/ /status /metrics /v2 /v2/models /v2/models/stats /v2/models/double/ready /v2/models/double/config";
    for path in paths.split(' ') {
        site.http.get(path).refuses(401, "Bearer");
        site.http.with("Authorization", format!("bearer  {TOKEN}")).get(path).text();
    }
    site.http.get("/none").refuses(401, "Bearer");
    site.http.control("double", "unload").refuses(401, "Bearer");
    let methods = "ModelInfer ModelStreamInfer ServerMetadata ModelReady ModelMetadata ModelConfig ModelStatistics \
                   RepositoryIndex RepositoryModelLoad RepositoryModelUnload";
    methods.split(' ').for_each(|it| grpc::refuses(site.grpc.raw(it, framed(&[])), Code::Unauthenticated, "Bearer"));
    for wrong in ["Bearer s3cre", "Bearer s3cret2", "Bearer S3CRET", "Bearers3cret", "Basic s3cret", "s3cret"] {
        site.http.with("Authorization", wrong).infer("double", &pair([0.0; 2])).refuses(401, "");
        grpc::refuses(site.grpc.with("authorization", wrong).raw("ModelInfer", framed(&[])), Code::Unauthenticated, "");
    }
    site.grpc.with("authorization", "Bearer s3cret").infer(request("double", &row([0.0; 2]))).unwrap();

    ["live", "ready"].iter().for_each(|it| assert_eq!(site.http.get(&format!("/v2/health/{it}")).json()[it], true));
    assert!(["ServerLive", "ServerReady"].iter().all(|it| site.grpc.call::<Flag>(it, ()).unwrap().value));
    assert!(site.grpc.serves(""));

    // A browser repeats a password unasked, so it opens the page and nothing else.
    let browser = site.http.with("Authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("me:{TOKEN}"))));
    assert!(site.http.get("/").header("WWW-Authenticate").unwrap().starts_with("Basic"));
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
        let site = Folder::usual().serve_with(configure);
        let (http, grpc) =
            (site.http.with("Authorization", "Bearer s3cret"), site.grpc.with("authorization", "Bearer s3cret"));
        for (verb, method) in [("unload", "RepositoryModelUnload"), ("load", "RepositoryModelLoad")] {
            assert_eq!(http.control("double", verb).status, if over_http { 200 } else { 403 });
            let code = grpc.call::<()>(method, control("double")).err().map(|status| status.code());
            assert_eq!(code, (!over_grpc).then_some(Code::PermissionDenied));
        }
        assert_eq!((http.factor("double"), &*http.index()), (2.0, "double:READY"));
    }
    Folder::usual().serve().http.with("Origin", "null").control("double", "unload").refuses(403, "web pages");
}

#[test]
fn a_name_cannot_reach_outside_the_repository() {
    let outside = Folder::usual().with("secret/1/model.onnx", scaler(2.0));
    let site =
        Folder::new().with("inner/deeper/model.onnx", scaler(2.0)).serve_with(|it| it.loading(Loading::OnFirstUse));
    let up = format!("../{}", outside.root().file_name().unwrap().display());
    let whole = outside.path("secret").display().to_string();
    for name in
        [&format!("{up}/double"), &format!("{up}/secret"), &up, &whole, "..", ".", "inner/deeper", "..\\a", "a\0"]
    {
        let encoded: String = name.bytes().map(|byte| format!("%{byte:02x}")).collect();
        site.http.control(&encoded, "load").refuses(404, "no model");
        site.http.infer(&encoded, &pair([0.0; 2])).refuses(404, "no model");
        grpc::refuses(site.grpc.call::<()>("RepositoryModelLoad", control(name)), Code::NotFound, "no model");
    }
    assert!(site.engine.models().is_empty());
}

#[test]
fn any_name_is_served_and_stays_text() {
    let name = "a/<b> \"c\"\\\n%41+é";
    let folder = Folder::usual();
    let path = folder.path("double.onnx");
    let site = folder.serve_with(|builder| builder.model(name, path));
    let encoded: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
    assert_eq!(site.http.infer(&encoded, &pair([0.0; 2])).json()["model_name"], name);
    assert_eq!(site.grpc.infer(request(name, &row([0.0; 2]))).unwrap().model_name, name);
    assert_eq!(site.http.get("/status").json()["models"][0]["name"], name);
    assert_eq!(site.http.metric(r#"vkserve_request_seconds_count{model="a/<b> \"c\"\\\n%41+é"}"#), Some(2.0));
    assert!(!site.http.get("/").text().contains("<b> \"c\""));
}
