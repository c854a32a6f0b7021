# Three replicas behind the name `feed`, and the two ranks of a job. In this folder:
#
#   openssl rand -hex 32 >token
#   docker compose up
#
# Each trainer prints the checksum of its epoch. It stays the same if you kill a replica on the way.
# The token file is mounted with its own mode, and user 65534 has to read it.

x-container: &container
  image: ${IMAGE:-shardfeed-python}
  read_only: true
  # Also HOME. Libraries such as torchvision write there, and some run what they have written.
  tmpfs: ["/tmp:exec,size=256m"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]
  volumes: ["./example:/app:ro"]

x-trainer: &trainer
  <<: *container
  # `feed` builds the image.
  pull_policy: never
  depends_on: [feed]
  entrypoint: [shardfeed, run, --, python3, /app/train.py, "feed:7461"]
  healthcheck:
    disable: true

x-job: &job
  SHARDFEED_TOKEN_FILE: /run/secrets/token
  WORLD_SIZE: "2"

services:
  feed:
    <<: *container
    build:
      context: ..
      dockerfile: docker/python.Dockerfile
    command: [serve, "spirals=python:/app/data.py:Spirals", --workers, "2"]
    environment:
      SHARDFEED_TOKEN_FILE: /run/secrets/token
      SHARDFEED_CACHE_DIR: /var/cache/shardfeed
      # Docker gives a volume no limit of its own.
      SHARDFEED_CACHE_SIZE: 10GiB
    volumes: ["./example:/app:ro", "cache:/var/cache/shardfeed"]
    restart: on-failure
    deploy:
      replicas: 3
      resources:
        limits:
          memory: 1G

  trainer-0:
    <<: *trainer
    environment:
      <<: *job
      RANK: "0"

  trainer-1:
    <<: *trainer
    environment:
      <<: *job
      RANK: "1"

volumes:
  # The replicas share it.
  cache:

networks:
  default:
    # The token travels in the clear, so nothing is published.
    internal: true

secrets:
  token:
    file: ${TOKEN_FILE:-./token}
