"""The public ports: their server, their guards, gRPC and REST.

Every route that generates makes a `GenerationRequest` of its body, and gives that to `routing/`. A REST dialect has a
module for its requests and one for its replies, and `generation_response.py` runs any of them.
`openai/request_fields.py` lists the fields that are refused or ignored. `keep_alive.py` fills a stream's silences.
"""
