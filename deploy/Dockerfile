# The `vkserve` command. From the top of the repository:  docker build --file deploy/Dockerfile --tag vkserve .

FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin vkserve

FROM debian:trixie-slim
# libvulkan1 is the loader. Mesa drives AMD and Intel GPUs. NVIDIA's runtime mounts the host's driver, which needs
# libEGL and libXext even with no display.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home vkserve \
    && install --directory --owner vkserve /home/vkserve/.cache /models
COPY --from=build /source/target/release/vkserve /usr/local/bin/

# Without `graphics`, NVIDIA's runtime leaves out the Vulkan driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/vkserve
EXPOSE 8000 8001
ENTRYPOINT ["vkserve"]
CMD ["serve", "/models", "--http=0.0.0.0:8000", "--grpc=0.0.0.0:8001"]
