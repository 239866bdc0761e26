# One agent. In each of 4 rounds an enemy appears, and the agent earns up to 1: a third each for
# its weapon, its dodge and its aim. So the best return is 4.
#
# The best weapon and dodge are those with the enemy's number. Half the time the weapon is jammed,
# or the way is blocked, and then the next one is the best. Only the mask shows that.
extends "res://controller.gd"

const ROUNDS = 4

var rounds_played = 0
var enemy = 0
var weapon_ready = []
var way_open = []
var order = null
var illegal_actions = 0


func get_action_space() -> Dictionary:
	return {
		"weapon": {"size": 4, "action_type": "discrete"},
		"aim": {"size": 1, "action_type": "continuous"},
		"dodge": {"size": 3, "action_type": "discrete"},
	}


func get_obs() -> Dictionary:
	var mask = {"weapon": weapon_ready, "dodge": way_open}  # Such as [1.0, 0.0, 1.0].
	if onnx_model:
		mask = flattened(mask)
	return {"obs": [enemy, 1 - enemy], "action_mask": mask}


func flattened(masks):
	var flat = []
	for action in get_action_space():
		flat += masks.get(action, [])
	return flat


func set_action(action):
	order = action


# The game's own verdict. In Python: env.call("illegal_count").
func illegal_count():
	return illegal_actions


func _ready():
	restart()


func _physics_process(_delta):
	if needs_reset:
		restart()
	elif order != null:
		fight()
	order = null


func fight():
	var aim_score = 1.0 - abs(order["aim"][0] - (enemy - 0.5))
	reward += (score(order["weapon"], weapon_ready) + score(order["dodge"], way_open) + aim_score) / 3
	rounds_played += 1
	if rounds_played == ROUNDS:
		done = true
		restart()  # Now, so that the mask sent with `done` is the next episode's.
	else:
		next_enemy()


func score(choice, allowed):
	if not allowed[int(choice)]:
		illegal_actions += 1
	var best = enemy if allowed[enemy] else enemy + 1
	return 1.0 if choice == best else 0.0


func restart():
	needs_reset = false
	rounds_played = 0
	next_enemy()


func next_enemy():
	enemy = randi() % 2
	weapon_ready = random_mask(4)
	way_open = random_mask(3)


func random_mask(size):
	var allowed = []
	for choice in size:
		allowed.append(1.0 if choice == enemy + 1 or randf() < 0.5 else 0.0)
	return allowed
