"""How `trialyard tune` trains a network on images."""
