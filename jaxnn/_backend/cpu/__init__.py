"""Fast paths and size thresholds that work around the slow spots of XLA's CPU back end."""
