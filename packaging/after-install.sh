# Both packages run this once their files are in place. `upgrade` is set if they replace a package.
prefix=/opt/nri-cpuset
failed=
# To take over a service that was installed by pip is an upgrade too.
[ ! -e /etc/systemd/system/nri-cpuset.service ] || upgrade=yes

if [ -n "${DPKG_ROOT-}" ] || [ ! -d /run/systemd/system ]; then
    echo "nri-cpuset: systemd is not running. On the running node, run: nri-cpuset install"
elif [ -n "$upgrade" ] && ! systemctl is-enabled --quiet nri-cpuset.service 2>/dev/null; then
    systemctl try-restart nri-cpuset.service 2>/dev/null || true
else
    "$prefix/bin/nri-cpuset" install || case $? in
    3 | 4) ;; # It is installed, and has said what is left to do.
    *)
        failed=yes
        # A daemon must not go on with files that are no longer its own.
        systemctl try-restart nri-cpuset.service 2>/dev/null || true
        echo "nri-cpuset: the service is not set up. Fix the above, then run: nri-cpuset install" >&2
        ;;
    esac
fi

# The package takes the place of an installation by pip.
venv=${DPKG_ROOT-}$prefix
if [ -f "$venv/pyvenv.cfg" ]; then
    find "$venv/bin/" -mindepth 1 -maxdepth 1 ! -name nri-cpuset -exec rm -rf {} +
    for name in .gitignore include lib lib64 share pyvenv.cfg; do
        rm -rf "${venv:?}/$name"
    done
fi

# A first install may precede the runtime's, as in a node's image. Only a failed upgrade is an error.
[ -z "$failed" ] || [ -z "$upgrade" ]
