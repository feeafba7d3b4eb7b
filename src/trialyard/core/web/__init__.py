"""What trialyard's own web servers share: where they listen, whom they let in, how they run."""
