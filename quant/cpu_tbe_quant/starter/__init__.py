"""The config that `convert --write-config` proposes."""
