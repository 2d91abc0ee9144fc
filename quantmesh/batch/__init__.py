"""`quantmesh run-batch`: a client of the REST API that answers a file of requests, each exactly once."""
