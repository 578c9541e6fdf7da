"""The slowest tests run only some of their cases, unless pytest is given `--all`."""

# Every nth case runs. Of a test with 0, none does.
STRIDES = {
    "test_each_cell_is_as_the_support_table_has_it": 5,
    "test_one_graph_for_each_kind_of_layer_serves_every_length_and_cache": 4,
    "test_speculation_gives_greedys_logits_cold_and_warm": 3,
    "test_one_capture_replays_across_windows_blocks_and_rewinds": 2,
    "test_patched_generate_and_states_share_their_graphs": 3,
    "test_inductor": 2,
    "test_fullgraph_compiles_the_whole_step_with_no_mask_and_no_gather": 2,
    "test_no_process_is_left_behind": 2,
    "test_without_a_compiler_there_is_one_warning": 0,
    "test_tensor_parallelism_in_two_processes": 0,
    "test_generate_gives_stocks_tokens": 4,
    "test_another_input_is_never_answered_from_the_old_one": 2,
    "test_stocks_tokens_from_one_prefill": 2,
    "test_quantized_weights": 2,
    "test_autocast_is_as_near_to_float32_as_a_forward_without_cache": 2,
    "test_the_step_after_an_image_is_compiled_once": 2,
    "test_equal_longer_shorter_and_edited_prompts": 2,
    "test_steps_and_extends_across_block_boundaries": 2,
    "test_the_plan_knows_a_static_cache_to_the_byte": 2,
    "test_a_model_decodes_through_the_kernel": 2,
    "test_beams_and_a_window": 0,
}
