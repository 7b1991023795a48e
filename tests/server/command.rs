//! `vkserve serve` as a process: its arguments, its log, its signals and its footprint.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use prost::Message;
use serde_json::Value;

use crate::bad_input::mutate;
use crate::grpc::{self, GrpcClient, framed, request};
use crate::http::{HttpClient, pair};
use crate::rig::eventually;
use crate::test_server::{TOKEN, TestRepository, row, scaler};

struct ServerProcess {
    child: Child,
    http: HttpClient,
    grpc: GrpcClient,
    folder: TestRepository,
}

/// `line` is the arguments, with spaces between them.
pub fn command(folder: &TestRepository, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vkserve"));
    command.args(line.split_whitespace()).current_dir(folder.root()).env_remove("VKSERVE_TOKEN").env("NO_COLOR", "1");
    command
}

/// Runs `command` under the limits that `ulimit` sets with these `options`.
#[cfg(unix)]
pub fn with_ulimit(options: &str, command: Command) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("ulimit {options} && exec \"$0\" \"$@\""));
    shell.arg(command.get_program()).args(command.get_args());
    shell.current_dir(command.get_current_dir().unwrap()).env_remove("VKSERVE_TOKEN");
    shell
}

#[track_caller]
pub fn assert_exits(command: &mut Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && stderr.contains(cause), "{command:?}: {output:?}");
}

impl ServerProcess {
    fn start(folder: TestRepository, line: &str) -> Self {
        Self::start_with(folder, line, |command| command)
    }

    fn start_with(folder: TestRepository, line: &str, wrap: impl FnOnce(Command) -> Command) -> Self {
        let line = format!("serve --device cpu --no-cache --http 127.0.0.1:0 --grpc localhost:0 {line}");
        let mut command = wrap(command(&folder, &line));
        let mut child =
            command.stdout(Stdio::piped()).stderr(File::create(folder.path(".log")).unwrap()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut address = |prefix| lines.next().unwrap().unwrap().strip_prefix(prefix).unwrap().parse().unwrap();
        let http = HttpClient::new(address("listening on http://"));
        let grpc = GrpcClient::new(address("listening on grpc://"));
        let process = Self { child, http, grpc, folder };
        eventually("it is ready", || process.grpc.serves(""));
        process
    }

    #[cfg(unix)]
    fn terminate(&self) {
        assert!(
            Command::new("sh").arg("-c").arg(format!("kill -TERM {}", self.child.id())).status().unwrap().success()
        );
    }

    #[cfg(target_os = "linux")]
    fn private_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.lines().find_map(|it| it.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok()).unwrap()
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path(".log")).unwrap()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn paths_are_files_named_models_model_folders_or_repositories() {
    let folder = TestRepository::with_double()
        .with("all/inner.onnx", scaler(3.0))
        .with("one/config.pbtxt", "")
        .with("one/7/model.onnx", scaler(7.0))
        .with("triton/deep/1/model.onnx", scaler(4.0))
        .with("token", format!("{TOKEN}\r\n"));
    let process = ServerProcess::start(folder, "double.onnx named=all all one/ deep=triton --token-file token");
    assert_eq!(process.http.get("/v2").status, 401);
    let http = process.http.with("Authorization", format!("Bearer {TOKEN}"));
    assert_eq!(["double", "named", "inner", "one", "deep"].map(|model| http.factor(model)), [2.0, 3.0, 3.0, 7.0, 4.0]);
    assert!(!process.log().contains(TOKEN));
}

#[test]
fn model_flags_are_defaults_that_a_toml_file_overrides() {
    let folder = TestRepository::with_double().with("own.onnx", scaler(3.0));
    folder.write("own.toml", "version = 1\nmax_batch = 2\noutputs = ['y']");
    let process = ServerProcess::start(folder, ". --max-batch 5 --batch-delay 70us --extract minus --lazy=false");
    for (model, max_batch, output) in [("double", 5, "minus"), ("own", 2, "y")] {
        let config = process.http.get(&format!("/v2/models/{model}/config")).json();
        assert_eq!(config["max_batch_size"], max_batch);
        assert_eq!(config["dynamic_batching"]["max_queue_delay_microseconds"], 70);
        assert_eq!(config["output"].as_array().unwrap().len(), 1);
        assert_eq!(config["output"][0]["name"], output);
    }
}

#[test]
fn ignored_files_are_logged_once() {
    let passed_over = ["duoble.toml", "double.toml.txt", "double.pbtxt", "net.pt", "empty/config.yaml", "twice.onnx"];
    let folder = TestRepository::with_double().with("double.toml", "version = 1").with("twice/model.onnx", scaler(1.0));
    passed_over.iter().for_each(|file| folder.write(file, ""));
    let process = ServerProcess::start(folder, ". --allow-host proxy.test");
    (0..2).for_each(|_| _ = process.http.with("Host", "proxy.test").index());
    let log = process.log();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("a file is passed over")));
    assert_eq!(warnings.len(), passed_over.len(), "{log}");
    for file in passed_over {
        assert!(warnings.iter().any(|warning| warning.contains(&format!("./{file}: "))), "{file}: {log}");
    }
}

#[test]
fn a_load_that_keeps_failing_is_logged_once_for_the_same_files() {
    let folder = TestRepository::with_double().with("broken.onnx", "no");
    let process = ServerProcess::start(folder, ". --load request");
    for (contents, lines) in [("no", 1), ("still no", 2)] {
        process.folder.write("broken.onnx", contents);
        (0..3).for_each(|_| assert_eq!(process.http.control("broken", "load").status, 400));
        assert_eq!(process.log().matches("failed to load").count(), lines, "{}", process.log());
    }
}

#[cfg(unix)]
#[test]
fn the_server_raises_its_limit_on_open_files() {
    let limited = |command| with_ulimit("-Sn 64", command);
    let process = ServerProcess::start_with(TestRepository::with_double(), ". --workers 1", limited);
    let mut connections = Vec::from_iter((0..80).map(|_| process.http.begin("GET", "/v2", b"")));
    assert!(connections.iter_mut().all(|connection| connection.reply().status == 200));
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_files_is_logged_once() {
    const LIMIT: usize = 48;
    let limited = |command| with_ulimit(&format!("-n {LIMIT}"), command);
    let process = ServerProcess::start_with(TestRepository::with_double(), ". --workers 1", limited);
    let last_descriptor = std::path::PathBuf::from(format!("/proc/{}/fd/{}", process.child.id(), LIMIT - 1));
    for _ in 0..2 {
        let connections = Vec::from_iter((0..LIMIT).map(|_| process.http.connect()));
        eventually("it has run out", || last_descriptor.is_symlink() && process.log().contains("os error 24"));
        drop(connections);
        assert_eq!(process.http.begin("GET", "/v2", b"").reply().status, 200);
    }
    assert_eq!(process.log().matches("os error 24").count(), 1, "{}", process.log());
}

#[test]
fn what_cannot_be_served_is_one_clear_error() {
    let folder = TestRepository::with_double().with("empty", "\n");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (line, status, cause) in [
        ("--http 127.0.0.1:0 none.onnx", 1, "none.onnx"),
        ("--http off .", 1, "both off"),
        (&format!("--http {} .", taken.local_addr().unwrap()), 1, "cannot listen on 127.0.0.1"),
        ("--http 127.0.0.1:0 --token-file none .", 1, "cannot read none"),
        ("--http 127.0.0.1:0 --token-file empty .", 1, "a token must be"),
        ("--http 127.0.0.1:0 --workers 0 .", 1, "workers"),
        ("--http 127.0.0.1:0 --allow-host *.test .", 1, "is not a host's name"),
        ("--http 127.0.0.1:0 --watch=0s .", 1, "must not be zero"),
        ("--http 8000 .", 2, "a host and a port"),
        ("--http off --load never .", 2, "first-use"),
    ] {
        assert_exits(&mut command(&folder, &format!("serve --device cpu --grpc off {line}")), status, cause);
    }
    let help = String::from_utf8(command(&folder, "serve --help").output().unwrap().stdout).unwrap();
    assert!(help.contains("[default: 127.0.0.1:8000]") && help.contains("[default: 127.0.0.1:8001]"));
    let flags = help.split_whitespace().filter(|word| word.starts_with("--")).map(|it| it.split('[').next().unwrap());
    let manual =
        [include_str!("../../docs/serving.md"), include_str!("../../docs/cli.md"), "--help --verbose..."].concat();
    assert_eq!(Vec::from_iter(flags.filter(|flag| !manual.contains(flag))), [""; 0]);
}

#[cfg(unix)]
#[test]
fn sigterm_drains_and_names_stay_inside_their_log_lines() {
    for format in ["text", "json"] {
        let folder = TestRepository::with_double().with("a\nFORGED\x1b[2J.onnx", "broken");
        let mut process = ServerProcess::start(folder, &format!(". -v --log {format}"));
        process.grpc.infer(request("b\nFORGED\x1b[2J", &row([0.0; 2]))).unwrap_err();
        let mut slow = process.http.with("Expect", "100-continue").connect();
        let body = pair([1.0, 2.0]).to_string();
        slow.send(process.http.with("Expect", "100-continue").head("POST", "/v2/models/double/infer", body.len()));
        assert_eq!((&mut slow.0).lines().map(Result::unwrap).take(2).collect::<String>(), "HTTP/1.1 100 Continue");
        process.terminate();
        eventually("it takes no connections", || process.http.is_refused());
        slow.send(body);
        assert_eq!(slow.reply().json()["outputs"][0]["data"][1], 4.0);
        assert_eq!(process.child.wait().unwrap().code(), Some(0));

        let log = process.log();
        assert!(log.matches("FORGED").count() >= 2 && !log.contains("\nFORGED") && !log.contains('\x1b'), "{log}");
        if format == "json" {
            let events = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
            assert!(events.iter().any(|it| it["message"] == "loaded" && it["model"] == "double" && it["version"] == 1));
            assert!(events.iter().any(|it| it["protocol"] == "grpc" && it["status"] == 404));
        }
    }
}

#[cfg(unix)]
#[test]
fn the_server_serves_unready_for_the_drain_delay_unless_a_second_signal_comes() {
    let mut process = ServerProcess::start(TestRepository::with_double(), ". --drain-delay 1h");
    process.terminate();
    eventually("it is unready", || !process.grpc.serves(""));
    assert_eq!(process.http.factor("double"), 2.0);
    process.terminate();
    assert_eq!(process.child.wait().unwrap().code(), Some(1));
}

#[cfg(target_os = "linux")]
#[test]
fn memory_threads_descriptors_and_series_stay_flat() {
    let process = ServerProcess::start(
        TestRepository::with_double().with("broken.onnx", "no").with("cycled.onnx", scaler(3.0)),
        ". --load first-use",
    );
    let http = &process.http;
    let proc = format!("/proc/{}", process.child.id());
    let mut random = fastrand::Rng::with_seed(1);
    let json = pair([1.0, 2.0]).to_string();
    let message = request("double", &row([1.0, 2.0]));
    let mut traffic = |rounds| {
        for round in 0..rounds {
            // The name is 8 KiB long, so that any leak of a request shows in the memory use.
            let name = format!("{round:08000}");
            assert_eq!(http.factor("double"), 2.0);
            process.grpc.infer(grpc::InferRequest { id: name.clone(), ..message.clone() }).unwrap();
            assert_eq!((http.infer(&name, &pair([0.0; 2])).status, http.control(&name, "load").status), (404, 404));
            assert_eq!(http.get("/v2/models/broken").status, 503);
            process.grpc.infer(request(&name, &row([0.0; 2]))).unwrap_err();
            http.post("/v2/models/double/infer", mutate(&mut random, json.as_bytes()));
            let _ = process.grpc.raw("ModelInfer", framed(&mutate(&mut random, &message.encode_to_vec())));
            http.connect().send(http.head("POST", "/v2/models/double/infer", 100_000) + &name);
            if round % 10 == 0 {
                assert_eq!((http.factor("cycled"), http.control("cycled", "unload").status), (3.0, 200));
            }
        }
    };
    let count = |folder| std::fs::read_dir(format!("{proc}/{folder}")).unwrap().count();
    let footprint = || {
        eventually("it is idle", || http.metric("vkserve_connections{protocol=\"http\"}") == Some(1.0));
        (process.private_kib(), count("task"), count("fd"), http.get("/metrics").text().lines().count())
    };
    traffic(200);
    let (kib, threads, descriptors, series) = footprint();
    traffic(800);
    eventually("threads and descriptors are back", || count("task") <= threads && count("fd") <= descriptors);
    let after = footprint();
    assert!(after.0 < kib + 3000 && after.3 == series, "{kib} KiB and {series} lines became {after:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_server_gives_back_the_buffers_of_large_inputs() {
    let folder = TestRepository::new().with("same.onnx", crate::test_server::identity(crate::build::F32, &[-1]));
    let process = ServerProcess::start(folder, ".");
    let before = process.private_kib();
    // The model refuses the input once it has been read, so the buffer is all the memory that it takes.
    let x = vkserve::Tensor::vector(vec![1_u8; 24 << 20]);
    for _ in 0..2 {
        process.http.infer_binary("same", &crate::inference::binary_request(&x), x.as_bytes()).refuses(400, "u8");
        eventually("the buffer has gone back", || process.private_kib() < before + (12 << 10));
    }
}
