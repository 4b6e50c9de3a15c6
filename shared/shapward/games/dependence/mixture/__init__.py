"""A Bayesian Gaussian mixture with category tables: column encoding and Gibbs sampling."""
