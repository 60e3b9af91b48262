# docker compose -f docker-compose.yml -f compose.cuda.yml up -d --build
services:
  api: &on-gpu
    build:
      context: .
      args:
        TORCH: cu132
    environment:
      NEXTPICK_DEVICE: cuda
    gpus: all
  worker: *on-gpu
