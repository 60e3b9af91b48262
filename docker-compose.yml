# Set the two passwords in .env first: see docs/deployment.md.
services:
  api:
    build: .
    command: [nextpick, serve, --host, 0.0.0.0, --port, "8000", --no-jobs]
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    ports:
      - "${BIND:-127.0.0.1}:${PORT:-8000}:8000"
    env_file: &env_file # every other NEXTPICK_* and AWS_* variable
      - path: .env
        required: false
    environment: &settings
      NEXTPICK_HOME: /data
      NEXTPICK_DATABASE_URL: postgresql://nextpick@postgres:5432/nextpick
      # Not in the URL, where characters such as @ and / would need escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
      NEXTPICK_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}@redis:6379/0
      NEXTPICK_ADMIN_KEY: ${NEXTPICK_ADMIN_KEY:-}
      NEXTPICK_API_KEY: ${NEXTPICK_API_KEY:-}
      NEXTPICK_OLD_ADMIN_KEY: ${NEXTPICK_OLD_ADMIN_KEY:-}
      NEXTPICK_OLD_API_KEY: ${NEXTPICK_OLD_API_KEY:-}
      NEXTPICK_RETRAIN_SECONDS: ${NEXTPICK_RETRAIN_SECONDS:-}
    volumes:
      - nextpick:/data
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_healthy

  worker:
    build: .
    command: [nextpick, worker]
    init: true
    restart: unless-stopped
    cpu_shares: 128 # an eighth of the usual, so that serving comes first
    healthcheck:
      disable: true # the image's asks for the API
    env_file: *env_file
    environment: *settings
    volumes:
      - nextpick:/data
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: nextpick
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that runs during first set-up listens only on its socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, nextpick]
      interval: 5s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    # Only a cache, so it is bounded and saves nothing.
    command:
      - redis-server
      - --save
      - ""
      - --maxmemory
      - 256mb
      - --maxmemory-policy
      - allkeys-lru
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      retries: 12

volumes:
  nextpick:
  postgres:
