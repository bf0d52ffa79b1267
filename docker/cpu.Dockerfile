# docker build -f docker/cpu.Dockerfile -t polyrank .
FROM python:3.12-bookworm AS build
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY . /source
# An install succeeds even if the kernels fail to compile, so that is checked.
RUN /opt/venv/bin/pip install --no-cache-dir "/source[postgres,ray,s3]" \
    && /opt/venv/bin/python -c "from polyrank.kernels.cpu import usable_instruction_sets as built; assert built()"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 1000 --create-home --home-dir /data polyrank
USER 1000
ENV PATH=/opt/venv/bin:$PATH
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["polyrank", "serve", "--host", "0.0.0.0"]
