from shapward_cli.main import app

app(prog_name="shapward")
