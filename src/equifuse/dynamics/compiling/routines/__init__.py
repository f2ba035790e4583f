"""The generated code of a step that lies around the network. It knows no model, so it is compiled once."""
