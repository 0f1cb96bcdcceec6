# The service, Postgres and one GPU worker. Set the three required variables, here or in .env:
#   KERNELOPT_WEBHOOK_SECRET=... GITHUB_TOKEN=... POSTGRES_PASSWORD=... docker compose up --build
name: kernelopt

x-kernelopt: &kernelopt
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  depends_on:
    postgres: {condition: service_healthy}

x-environment: &environment
  KERNELOPT_DATABASE_URL: postgresql://kernelopt:${POSTGRES_PASSWORD:?use letters and digits}@postgres/kernelopt
  GITHUB_TOKEN: ${GITHUB_TOKEN:?a token that may write contents and pull requests}
  GITHUB_SERVER_URL: ${GITHUB_SERVER_URL:-}

services:
  service:
    <<: *kernelopt
    environment:
      <<: *environment
      KERNELOPT_WEBHOOK_SECRET: ${KERNELOPT_WEBHOOK_SECRET:?the secret of the webhook}
    ports:
      - 127.0.0.1:8000:8000 # for a reverse proxy with TLS on this host
    security_opt: [no-new-privileges]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/healthz")

  worker:
    <<: *kernelopt
    command: [worker]
    environment:
      <<: *environment
      OPENAI_API_KEY: ${OPENAI_API_KEY:-} # only for a repository whose config sets `llm`
      OPENAI_BASE_URL: ${OPENAI_BASE_URL:-}
    volumes:
      - worker:/var/lib/kernelopt
    # Models run under Landlock, which needs no privileges. bubblewrap cannot mount /proc here.
    security_opt: [no-new-privileges]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  postgres:
    image: postgres:17.6-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: kernelopt
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?use letters and digits}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kernelopt]
      interval: 5s

volumes:
  postgres:
  worker:
