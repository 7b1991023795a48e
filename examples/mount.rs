//! Mounts vkserve's routes in an application's own actix-web and tonic servers.
//!
//! ```sh
//! cargo run --example mount -- src/cli/demo/models
//! curl 127.0.0.1:8080/ml/v2/models/wine
//! ```

use std::error::Error;

use actix_web::{App, HttpServer, web};
use vkserve::Engine;
use vkserve::server::Server;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("name a folder of models")?;
    let engine = Engine::builder().start()?;
    // With no address of its own, this server only loads the models.
    let models = Server::builder(&engine).repository(folder).start()?;

    let grpc = tonic::transport::Server::builder().add_service(models.grpc_service()).add_service(models.grpc_health());
    let app = move || {
        App::new().route("/", web::get().to(async || "The models are under /ml/.\n")).service(models.actix_scope("/ml"))
    };
    // Without half-closed connections, a client that leaves cancels its request.
    let http = HttpServer::new(app).h1_allow_half_closed(false).tcp_nodelay(true).bind("127.0.0.1:8080")?;

    println!("HTTP on 127.0.0.1:8080 and gRPC on 127.0.0.1:8081, until Ctrl-C");
    actix_web::rt::System::new().block_on(async {
        tokio::select! {
            stopped = http.run() => Ok(stopped?),
            stopped = grpc.serve("127.0.0.1:8081".parse()?) => Ok(stopped?),
        }
    })
}
