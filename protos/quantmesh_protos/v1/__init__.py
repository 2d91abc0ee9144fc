"""The `quantmesh.v1` messages and services. `make protos` writes the stubs from the .proto files."""
