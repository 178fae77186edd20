# From the repository's root: docker build -f cluster/Dockerfile -t YOUR-REGISTRY/raydebias:0.1.0 .
# torch's wheel brings the CUDA libraries, and the node's NVIDIA runtime brings the driver.
FROM rayproject/ray:2.61.0-py311
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /home/ray/raydebias
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray raydebias raydebias
COPY --chown=ray search_spaces search_spaces
RUN pip install --no-cache-dir torch==2.14.1 '.[dicom,heic,xlsx]'
WORKDIR /home/ray
