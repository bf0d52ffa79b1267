# docker build -f docker/cuda.Dockerfile -t polyrank-cuda .
# torch's usual wheels bring CUDA and Triton, and `docker run --gpus` brings the driver. Triton compiles its launchers
# when it first runs, so the image keeps its C compiler.
FROM python:3.12-bookworm
COPY . /source
RUN pip install --no-cache-dir "/source[postgres,ray,s3]" && useradd --uid 1000 --create-home --home-dir /data polyrank
USER 1000
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver there, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["polyrank", "serve", "--host", "0.0.0.0"]
