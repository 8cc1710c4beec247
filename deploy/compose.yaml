# Three ranks, one in each container. A container that is started again rejoins the others.
#
#   UNISONO_SECRET=$(openssl rand -hex 32) docker compose -f deploy/compose.yaml up
name: train

x-rank: &rank
  image: unisono-elastic
  command: [elastic]
  init: true
  restart: on-failure

x-job: &job
  WORLD_SIZE: "3"
  UNISONO_RENDEZVOUS: rank0:29600
  UNISONO_SECRET: ${UNISONO_SECRET:?set it to a random text}

services:
  rank0:
    <<: *rank
    environment: { <<: *job, RANK: "0" }
  rank1:
    <<: *rank
    environment: { <<: *job, RANK: "1" }
  rank2:
    <<: *rank
    environment: { <<: *job, RANK: "2" }
