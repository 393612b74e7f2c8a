// A sandbox has no /etc/passwd, /proc/cpuinfo or netlink, and libraries ask for all three as they load.

/**
 * @param {any} os
 * @param {string} name
 * @param {() => unknown} fallback
 */
function answerAnyway(os, name, fallback) {
  const ask = os[name]
  os[name] = (/** @type {unknown[]} */ ...args) => {
    try {
      const answer = ask(...args)
      return answer.length === 0 ? fallback() : answer
    } catch {
      return fallback()
    }
  }
}

export function mendSystemQueries() {
  const os = process.getBuiltinModule('node:os')
  const cpu = () => ({ model: 'unknown', speed: 0, times: { user: 0, nice: 0, sys: 0, idle: 0, irq: 0 } })
  const loopback = {
    address: '127.0.0.1',
    netmask: '255.0.0.0',
    family: 'IPv4',
    mac: '00:00:00:00:00:00',
    internal: true,
    cidr: '127.0.0.1/8',
  }
  answerAnyway(os, 'userInfo', () => ({
    uid: process.getuid?.(),
    gid: process.getgid?.(),
    username: 'plugin',
    homedir: os.homedir(),
    shell: null,
  }))
  answerAnyway(os, 'cpus', () => Array.from({ length: os.availableParallelism() }, cpu))
  answerAnyway(os, 'networkInterfaces', () => ({ lo: [loopback] }))
}
