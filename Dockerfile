# An image with the three programs and the Python package, from the wheel that `./dev package` makes
# on Debian 12. For PyTorch, build with --build-arg EXTRAS=torch.
FROM debian:12-slim
ARG EXTRAS=
COPY dist/packages/*.whl /tmp/wheels/
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv ca-certificates tini \
    && python3 -m venv /opt/gradwire \
    && /opt/gradwire/bin/pip install --no-cache-dir /tmp/wheels/*.whl $EXTRAS \
    && useradd --uid 1000 --create-home gradwire \
    && rm -rf /var/lib/apt/lists/* /tmp/wheels
ENV PATH=/opt/gradwire/bin:$PATH PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/gradwire
# As process 1, a script would get no signal for which it has no handler.
ENTRYPOINT ["tini", "--"]
CMD ["gradwire", "--help"]
