"""What each latent responds to and promotes, as static pages."""
