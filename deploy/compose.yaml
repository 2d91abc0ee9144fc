services:
  quantmesh:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --config, /etc/quantmesh/mesh.yaml]
    init: true
    # gpus: all # with NVIDIA's container toolkit
    shm_size: 8gb # the store is here, and a container's default is 64 MB
    stop_grace_period: 70s # open requests get a minute to finish
    environment: # each is passed on if it is set
      - QUANTMESH_API_KEY
      - QUANTMESH_ADMIN_KEY
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    volumes:
      - ./mesh.yaml:/etc/quantmesh/mesh.yaml:ro
      - downloads:/home/quantmesh/.cache
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/health"]
      start_period: 10m

volumes:
  downloads:
