#include "ps/config/fleet_desc_schema.h"

static const struct proto_field sparse_naive[] = {
    {"learning_rate initial_range", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field sparse_adagrad[] = {
    {"learning_rate initial_g2sum initial_range", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field sparse_adam[] = {
    {"learning_rate initial_range beta1_decay_rate beta2_decay_rate ada_epsilon", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field rule_choice[] = {
    {"name", PROTO_STRING},
    {"naive", PROTO_MESSAGE, .message = sparse_naive},
    {"adagrad", PROTO_MESSAGE, .message = sparse_adagrad},
    {"adam", PROTO_MESSAGE, .message = sparse_adam},
    {0},
};

static const struct proto_field dense_adam[] = {
    {"learning_rate avg_decay_rate ada_decay_rate ada_epsilon mom_decay_rate", PROTO_REAL},
    {0},
};
static const struct proto_field dense_naive[] = {{"learning_rate avg_decay_rate", PROTO_REAL}, {0}};
static const struct proto_field dense_summary[] = {{"summary_decay_rate", PROTO_REAL}, {0}};
static const struct proto_field dense_average[] = {{"momentum", PROTO_REAL}, {0}};

static const struct proto_field dense_choice[] = {
    {"name", PROTO_STRING},
    {"adam", PROTO_MESSAGE, .message = dense_adam},
    {"naive", PROTO_MESSAGE, .message = dense_naive},
    {"summary", PROTO_MESSAGE, .message = dense_summary},
    {"moving_average", PROTO_MESSAGE, .message = dense_average},
    {0},
};

static const struct proto_field ctr[] = {
    {"nonclk_coeff click_coeff base_threshold delta_threshold delta_keep_days "
     "show_click_decay_rate delete_threshold delete_after_unseen_days",
     PROTO_REAL},
    {"ssd_unseenday_threshold", PROTO_INTEGER},
    {"show_scale zero_init", PROTO_BOOLEAN},
    {0},
};

static const struct proto_field save_filter[] = {
    {"param", PROTO_UNSIGNED},
    {"converter deconverter", PROTO_STRING},
    {0},
};

static const struct proto_field accessor[] = {
    {"accessor_class", PROTO_STRING},
    {"fea_dim embedx_dim embedx_threshold", PROTO_UNSIGNED},
    {"downpour_accessor_param ctr_accessor_param", PROTO_MESSAGE, .message = ctr},
    {"sparse_sgd_param", PROTO_MESSAGE, .message = sparse_adagrad},
    {"dense_sgd_param", PROTO_MESSAGE, .message = dense_choice},
    {"sparse_commonsgd_param embed_sgd_param embedx_sgd_param", PROTO_MESSAGE,
     .message = rule_choice},
    {"table_accessor_save_param", PROTO_MESSAGE, true, save_filter},
    {0},
};

static const struct proto_field table[] = {
    {"table_id shard_num shared_num sparse_table_cache_file_num", PROTO_UNSIGNED},
    {"table_class", PROTO_STRING},
    {"type", PROTO_ENUM, .values = "PS_SPARSE_TABLE PS_DENSE_TABLE"},
    {"compress_in_save enable_sparse_table_cache", PROTO_BOOLEAN},
    {"sparse_table_cache_rate", PROTO_REAL},
    {"accessor", PROTO_MESSAGE, .message = accessor},
    {0},
};

static const struct proto_field service[] = {
    {"server_class client_class service_class", PROTO_STRING},
    {"start_server_port server_thread_num", PROTO_UNSIGNED},
    {0},
};

static const struct proto_field downpour_server[] = {
    {"downpour_table_param", PROTO_MESSAGE, true, table},
    {"service_param", PROTO_MESSAGE, .message = service},
    {0},
};
static const struct proto_field server[] = {
    {"downpour_server_param", PROTO_MESSAGE, .message = downpour_server},
    {0},
};

static const struct proto_field downpour_worker[] = {
    {"downpour_table_param", PROTO_MESSAGE, true, table},
    {0},
};
static const struct proto_field worker[] = {
    {"downpour_worker_param", PROTO_MESSAGE, .message = downpour_worker},
    {0},
};

static const struct proto_field trainers_dense_table[] = {
    {"table_id fea_dim", PROTO_INTEGER},
    {"dense_variable_name dense_gradient_variable_name", PROTO_STRING, .repeated = true},
    {0},
};

static const struct proto_field trainers_sparse_table[] = {
    {"table_id feature_dim fea_dim", PROTO_INTEGER},
    {"slot_key slot_value slot_gradient", PROTO_STRING, .repeated = true},
    {0},
};

static const struct proto_field program[] = {
    {"program_id", PROTO_STRING},
    {"push_sparse_table_id push_dense_table_id pull_sparse_table_id pull_dense_table_id",
     PROTO_INTEGER, .repeated = true},
    {0},
};

static const struct proto_field trainer[] = {
    {"dense_table", PROTO_MESSAGE, true, trainers_dense_table},
    {"sparse_table", PROTO_MESSAGE, true, trainers_sparse_table},
    {"push_sparse_per_batch push_dense_per_batch pull_dense_per_batch", PROTO_INTEGER},
    {"skip_op", PROTO_STRING, .repeated = true},
    {"program_config", PROTO_MESSAGE, true, program},
    {0},
};

static const struct proto_field file_system[] = {
    {"fs_type", PROTO_ENUM, .values = "HDFS AFS"},
    {"uri user passwd hadoop_bin afs_conf", PROTO_STRING},
    {"buffer_size", PROTO_INTEGER},
    {0},
};

const struct proto_field fleet_desc_schema[] = {
    {"worker_class server_class instance_class init_gflags", PROTO_STRING},
    {"server_param", PROTO_MESSAGE, .message = server},
    {"worker_param", PROTO_MESSAGE, .message = worker},
    {"trainer_param", PROTO_MESSAGE, true, trainer},
    {"fs_client_param", PROTO_MESSAGE, .message = file_system},
    {0},
};
