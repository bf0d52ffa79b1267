# docker build -f docker/cuda.Dockerfile -t polyrank-cuda .
# torch's usual wheels bring CUDA and Triton, and `docker run --gpus` brings the driver. Triton compiles its launchers
# when it first runs, so the image keeps its C compiler.
FROM python:3.12-bookworm
COPY . /source
RUN pip install --no-cache-dir "/source[postgres,ray,s3]" && useradd --uid 1000 --create-home --home-dir /data polyrank
USER 1000
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["polyrank", "serve", "--host", "0.0.0.0"]
