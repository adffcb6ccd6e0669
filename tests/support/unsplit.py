"""The primitives of the newest JAX that are not in the table of rules, by the reason.

One that gets rows joins them. Those that stand only inside a kernel are left out.
"""

WITHOUT_RULE = {
    "It is a call, and the operations inside it are read in its place.": """
        custom_vmap_call eval_jaxpr jit remat_opt""",
    "JAX keeps it to itself, for lowering or differentiating another.": """
        call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin dot_product_attention_bwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd dot_product_attention_fwd
        from_edtype iota_2x32_shape scaled_matmul select_and_scatter tie to_edtype
        unreachable zeros_like coo_spmm coo_spmv csr_spmm csr_spmv""",
    "It takes no array that has rows.": """
        axis_index create_token after_all dim_as_value empty empty2 platform_index shape_assertion
        dimension_size stage""",
    "It runs code that the trace does not show, or that the compiler may replace.": """
        buffer_callback call_exported composite cudnn_fusion ffi_call fused_call io_callback
        mpmd_map pure_callback rnn_bwd rnn_fwd tpu_custom_call""",
    "It is a kernel, and those have a table of their own.": "custom_partitioning pallas_call",
    "It prints or checks, and sees all rows at once.": """
        assert_consumed_value check consume dce_sink debug_callback debug_print inspect_sharding""",
    "It works on a reference or a pinned buffer, whose contents no variable shows.": """
        accum_grad_in_ref addupdate broadcast_to create_linear empty_ref free_ref freeze get new_ref
        pin run_state swap unpin with_memory_space_constraint""",
    "Its numbers are not known to follow from an element's position.": """
        raw_bits rng_bit_generator rng_uniform""",
    "It is half of an exchange between devices, and a piece of what is in flight has no type.": """
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        ppermute_done ppermute_start precv psend psum_done psum_invariant_start reduce_scatter_done
        reduce_scatter_start""",
    "It changes which sums over devices are outstanding, which the passes do not follow.": """
        all_gather_reduced preduced reduced_vary_cast unreduced_pmax unreduced_pmin unreduced_psum
        unreduced_reduce_scatter vary_unreduced_cast""",
    "Which rows an element belongs to is decided by the data.": """
        ragged_all_to_all ragged_dot_general
        bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
        bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general
        bcsr_extract bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_todense
        csr_fromdense csr_matmat csr_matvec csr_todense spsolve todense""",
    "It puts a layout into its result's type, and JAX cannot stack such pieces.": "relayout",
    "It fixes the order of the operations inside it, which the passes change.": "program_order",
    "It moves a whole batch between hosts, outside of `jit`.": """
        global_array_to_host_local_array host_local_array_to_global_array""",
    "It is a rare exchange between devices, for which no rule has been written.": """
        pbroadcast_dynamic pmax_scatter pmin_scatter pxor""",
    "It takes one matrix, and no batch of them.": "cholesky_update",
    "It has a transpose of the user's, which nothing traces.": "linear_call",
}
