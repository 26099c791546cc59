"""`--target-kl`: the smallest mix whose measured KL stays under a limit."""
