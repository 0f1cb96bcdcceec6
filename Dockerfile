# The webhook service and its workers. torch's wheel brings the CUDA libraries, and the NVIDIA
# Container Toolkit brings the driver.
FROM python:3.12.11-slim-bookworm@sha256:519591d6871b7bc437060736b9f7456b8731f1499a57e22e6c285135ae657bf7

# Debian withdraws a package's version when it ships a security fix, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ git libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own: it is several GB, and changes rarely.
RUN pip install --no-cache-dir torch==2.13.0

COPY . /tmp/kernelopt
RUN pip install --no-cache-dir --constraint /tmp/kernelopt/constraints.txt /tmp/kernelopt \
    && rm -rf /tmp/kernelopt \
    && useradd --create-home --uid 10001 kernelopt \
    && install --directory --owner kernelopt /var/lib/kernelopt

USER 10001
WORKDIR /var/lib/kernelopt
ENV XDG_CACHE_HOME=/var/lib/kernelopt \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["kernelopt"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
