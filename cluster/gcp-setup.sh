#!/usr/bin/env bash
# The bucket, the workers' account and the network that cluster/gcp.yaml uses. `ray up` makes the head's account.
set -euo pipefail
[ $# -eq 4 ] || { echo "usage: $0 PROJECT REGION BUCKET SSH_FROM_CIDR" >&2; exit 2; }
project=$1 region=$2 bucket=$3 ssh_from=$4
export CLOUDSDK_CORE_PROJECT=$project

gcloud services enable compute.googleapis.com iam.googleapis.com cloudresourcemanager.googleapis.com
gcloud storage buckets create "gs://$bucket" --location "$region" --uniform-bucket-level-access
gcloud iam service-accounts create raydebias-worker
gcloud compute networks create raydebias --subnet-mode auto
gcloud compute firewall-rules create raydebias-ssh --network raydebias --allow tcp:22 --source-ranges "$ssh_from"
gcloud compute firewall-rules create raydebias-nodes --network raydebias --allow tcp,udp,icmp --source-ranges 10.128.0.0/9
# Last, because a new account takes some seconds to become known.
gcloud storage buckets add-iam-policy-binding "gs://$bucket" --role roles/storage.objectUser \
  --member "serviceAccount:raydebias-worker@$project.iam.gserviceaccount.com"
