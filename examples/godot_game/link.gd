# Answers the trainer, once per physics frame. With the plugin, the Sync node does this.
# Arguments: --port=N, --env_seed=N and --agents=N.
extends Node

const Duelist = preload("res://duelist.gd")

var options = {"port": 11008, "env_seed": 0, "agents": 16}
var peer = StreamPeerTCP.new()
var owed = ""  # The type of the reply that is due once the agents have had their frame.


func _ready():
	for argument in OS.get_cmdline_args():
		var pair = argument.trim_prefix("--").split("=")
		if pair.size() == 2 and pair[0] in options:
			options[pair[0]] = int(pair[1])
	seed(options["env_seed"])
	for _index in options["agents"]:
		add_child(Duelist.new())
	peer.connect_to_host("127.0.0.1", options["port"])
	while peer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_msec(1)
	if peer.is_connected_to_host():
		peer.set_no_delay(true)


func _physics_process(_delta):
	if owed == "reset":
		send({"type": "reset", "obs": ask_all("get_obs")})
	elif owed == "step":
		var reply = {"type": "step", "obs": ask_all("get_obs")}
		reply["reward"] = ask_all("get_reward")
		reply["done"] = ask_all("get_done")
		ask_all("zero_reward")
		ask_all("set_done_false")
		send(reply)
	owed = ""
	while owed == "":
		owed = handle(receive())


# Returns the type of the reply that has to wait for a frame, if there is one.
func handle(message):
	match message["type"]:
		"env_info":
			send({
				"type": "env_info",
				"observation_space": ask_all("get_obs_space"),
				"action_space": ask_all("get_action_space"),
				"n_agents": get_child_count(),
			})
		"call":
			send({"type": "call", "returns": ask_all(message["method"])})
		"reset":
			for agent in get_children():
				agent.needs_reset = true
			return "reset"
		"action":
			for index in get_child_count():
				get_child(index).set_action(message["action"][index])
			return "step"
		"close":
			get_tree().quit()
			return "nothing"
	return ""


func ask_all(method):
	var answers = []
	for agent in get_children():
		answers.append(agent.call(method))
	return answers


func send(message):
	peer.put_utf8_string(to_json(message))  # Its length in 4 bytes, then the text.


# Waits for a message. A trainer that is gone counts as one that said "close".
func receive():
	var header = peer.get_data(4)
	if header[0] != OK:
		return {"type": "close"}
	var size = 0
	for index in 4:
		size += header[1][index] << (8 * index)
	return parse_json(peer.get_utf8_string(size))
