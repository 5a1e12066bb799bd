#include "job/rdzv_config.h"

#include "base/net/ip.h"

const char *rdzv_endpoint_text(struct arena *arena, const struct rdzv_config *rdzv)
{
    if (rdzv->mode == RDZV_ETCD)
        return arena_printf(arena, "etcd%s://%.200s", rdzv->etcd.tls ? "s" : "",
                            strlist_join(arena, &rdzv->etcd.endpoints, ","));
    return rdzv->mode == RDZV_NONE
               ? "this node"
               : endpoint_format(arena, rdzv->coordinator.host, rdzv->coordinator.port);
}

const char *rdzv_guess_address(struct arena *arena, const struct rdzv_config *rdzv)
{
    const char *address = rdzv->address ? rdzv->address : host_own_address(arena);
    return !rdzv->address && ip_is_loopback(address) ? arena_strdup(arena, ip_default().text)
                                                     : address;
}
